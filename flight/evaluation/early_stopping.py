"""Ends a run once a validation metric has stopped improving."""

from flight.core import Callback, Round
from flight.errors import SetupError, check_choice, check_count, check_range, nearest


class EarlyStopping(Callback):
    """Stops after `patience` evaluations in a row that fail to beat the best by more than `min_delta`.

    The final model is the last round's. summary.json gives the best value and its round under `best`.
    `mode` is "max" or "min"; by default a metric that ends in "loss" is minimised.
    """

    affects_results = True

    def __init__(
        self, monitor: str = "val/top1", patience: int = 10, min_delta: float = 0.0, mode: str | None = None
    ) -> None:
        check_count("early_stopping.patience", patience)
        check_range("early_stopping.min_delta", min_delta, 0)
        mode = mode or ("min" if monitor.endswith("loss") else "max")
        check_choice("early_stopping.mode", mode, ("max", "min"))
        if {"test", "knn"} & set(monitor.split("/")):
            raise SetupError(
                f"early_stopping.monitor={monitor} would let test data choose the round. "
                "Watch a val/... metric, from partition.holdout or validation_data."
            )
        self.monitor, self.patience, self.min_delta = monitor, patience, min_delta
        self._sign = 1 if mode == "max" else -1

    def on_evaluate(self, round: Round) -> None:
        if self.monitor.startswith("val/") and not any(key.startswith("val/") for key in round.row):
            self._refuse(round)  # in round 0, before any training

    def on_round_end(self, round: Round) -> None:
        if not round.evaluated:
            return
        if self.monitor not in round.row:
            self._refuse(round)
        every, scored_only = round.run.plan.evaluate_every, self.monitor.startswith("val/")
        earlier = (row for row in round.run.rows if scored_only or row["round"] % every == 0)
        rows = [*(row for row in earlier if self.monitor in row), round.row]
        bar, waited = None, 0
        for row in rows:
            if row["round"] % every:
                continue  # evaluated only for being last, and the run may since have been extended
            value = row[self.monitor]
            if value is not None and (bar is None or self._sign * (value - bar) > self.min_delta):
                bar, waited = value, 0
            else:
                waited += 1
        if scored := [row for row in rows if row[self.monitor] is not None]:
            best = max(scored, key=lambda row: self._sign * row[self.monitor])
            round.run.summary["best"] = {
                "metric": self.monitor,
                "value": best[self.monitor],
                "round": best["round"],
            }
        if waited >= self.patience:
            round.stop(f"{self.monitor} did not improve in {waited} evaluations")

    def _refuse(self, round: Round) -> None:
        raise SetupError(
            f"early_stopping.monitor={self.monitor} is not logged.{nearest(self.monitor, round.row)} "
            "val/... metrics need partition.holdout, or validation_data."
        )
