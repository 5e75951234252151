"""Ends a run once a validation metric has stopped improving."""

import warnings

from flight.core import Callback, Round, Run
from flight.errors import SetupError, check_choice, check_count, check_range, nearest
from flight.metrics import MODES, direction, is_test_score
from flight.runfolder.record import DIRECTIONS


class EarlyStopping(Callback):
    """A callback that ends a run once a validation metric has stopped improving.

    The final model is that of the last round, not of the best. summary.json gives the best value and its round under
    `best`.

    Args:
        monitor: The key of the metric to watch. Test and kNN scores are refused, since test data must choose nothing.
        patience: The number of evaluations in a row without improvement after which the run ends.
        min_delta: An evaluation counts as an improvement only if it beats the best by more than this.
        mode: "max" if more is better, or "min". By default it follows a torchmetrics Metric's `higher_is_better`, or
            else the metric's name. If neither tells, flight guesses and warns.
    """

    affects_results = True

    def __init__(
        self, monitor: str = "val/top1", patience: int = 10, min_delta: float = 0.0, mode: str | None = None
    ) -> None:
        check_count("early_stopping.patience", patience)
        check_range("early_stopping.min_delta", min_delta, 0)
        if mode is not None:
            check_choice("early_stopping.mode", mode, MODES)
        if is_test_score(monitor):
            raise SetupError(
                f"early_stopping.monitor={monitor} would let test data choose the round. "
                "Watch a val/... metric, from partition.holdout or validation_data."
            )
        self.monitor, self.patience, self.min_delta = monitor, patience, min_delta
        self._mode, self._warned = mode, False

    def _sign(self, run: Run) -> int:
        if self._mode is not None:  # recorded, so that `compare` picks the same round
            run.summary[DIRECTIONS] = run.summary.get(DIRECTIONS, {}) | {self.monitor: MODES[self._mode]}
        if sign := direction(self.monitor, run.summary.get(DIRECTIONS)):
            return sign
        guess = "min" if self.monitor.endswith("loss") else "max"
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"Early stopping cannot tell whether a higher {self.monitor} is better, and takes mode={guess}. "
                "Set early_stopping.mode, or in Python `mode`, to max or min.",
                stacklevel=2,
            )
        return MODES[guess]

    def on_fit_start(self, run: Run) -> None:
        self._warned = False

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
        bar, waited, sign = None, 0, self._sign(round.run)
        for row in rows:
            if row["round"] % every:
                continue  # evaluated only for being last, and the run may since have been extended
            value = row[self.monitor]
            if value is not None and (bar is None or sign * (value - bar) > self.min_delta):
                bar, waited = value, 0
            else:
                waited += 1
        if scored := [row for row in rows if row[self.monitor] is not None]:
            best = max(scored, key=lambda row: sign * row[self.monitor])
            round.run.summary["best"] = {
                "metric": self.monitor,
                "value": best[self.monitor],
                "round": best["round"],
            }
        if waited >= self.patience:
            round.stop(f"{self.monitor} did not improve in {waited} evaluations")

    def on_fit_end(self, run: Run) -> None:
        # A last round between two evaluations may have been scored only after its end, and may be the best.
        number = len(run.rows) - 1
        if run.status == "finished" and number % run.plan.evaluate_every and self.monitor in run.rows[-1]:
            last = Round(run, number)
            last.row, last.evaluated = run.rows[-1], True
            self.on_round_end(last)

    def _refuse(self, round: Round) -> None:
        raise SetupError(
            f"early_stopping.monitor={self.monitor} is not logged.{nearest(self.monitor, round.row)} "
            "val/... metrics need partition.holdout, or validation_data."
        )
