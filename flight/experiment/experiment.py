"""One run as the command line describes it, for the commands and for notebooks alike."""

import os
import sys
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flight.config import overrides as words
from flight.config.catalogue import Catalogue
from flight.config.compose import load_settings
from flight.config.naming import run_folder
from flight.errors import check_flag
from flight.errors.types import typed
from flight.runfolder import layout
from flight.workers.ranks import find_ranks

if TYPE_CHECKING:  # settings are checked before torch is imported
    from flight.experiment.clients import Clients
    from flight.federation import Federation
    from flight.server.result import Result


class Experiment:
    """One run as the command line describes it: its checked settings, and what they build.

    `flight.build` makes one, and `fit` trains it.

    Attributes:
        settings: Every setting, as nested dicts. To change one, call `build` again. The run's config.yaml also holds
            what `init` and given weights add to them.
        folder: The run folder.
    """

    def __init__(self, settings: Mapping[str, Any], folder: Path) -> None:
        self.settings, self.folder = settings, folder

    def __repr__(self) -> str:
        return f"Experiment({str(self.folder)!r})"

    @cached_property
    def _complete(self) -> Mapping[str, Any]:
        from flight.experiment.start import completed

        return completed(self.settings, self.folder)

    @cached_property
    def clients(self) -> "Clients":
        """The model and the clients' data, which are read on first use.

        Its `model` is the untrained module, or a function from a client's id to one, and its `train` lists each
        client's training data.
        """
        from flight.experiment.assembly import build_clients

        return build_clients(self._complete)

    @cached_property
    def federation(self) -> "Federation":
        """The `Federation` that the settings describe, which writes to `folder`."""
        from flight.experiment.assembly import build_federation
        from flight.experiment.start import check_start, with_weights_hash

        check_start(self._complete, self.clients)
        return build_federation(with_weights_hash(self._complete, self.clients), self.clients, self.folder)

    def fit(self, overwrite: bool = False) -> "Result":
        """Do what `flight train` does: train or continue the run, then score it by the protocols in `evaluate`.

        Args:
            overwrite: Whether to replace the run in `folder` instead of continuing it, as `--overwrite` does.
        """
        from flight.workers.launch import together

        check_flag("overwrite", overwrite)
        with together(find_ranks()):
            return self._fit(overwrite)

    def _fit(self, overwrite: bool) -> "Result":
        from flight.experiment.evaluation.evaluate import evaluate_run
        from flight.runfolder.folder import read_summary
        from flight.tracking.progress import scores_text
        from flight.tracking.wandb_parts import sync_command

        federation = self.federation
        for line in self.clients.report:
            tell(line)
        with self.clients.reported():
            result = federation.fit(self.settings["rounds"], overwrite)
        if not result.is_server:
            return result
        summary = read_summary(self.folder)
        outcome = "Already finished" if result._was_finished else "Finished"
        reason = f" ({summary['stop_reason']})" if summary["stop_reason"] else ""
        idle = f", {count} of which changed no weight" if (count := summary.get("idle_rounds")) else ""
        scores = scores_text(summary["last"])
        rounds = f"{summary['round']} round{'s' * (summary['round'] != 1)}"
        print(f"{outcome} after {rounds}{idle}{reason}.  {scores}", flush=True)
        for protocol in self.settings["evaluate"]:
            print(evaluate_run(self.folder, [f"protocol={protocol}"]), flush=True)
        if summary.get("wandb", {}).get("mode") == "offline":
            print(f"W&B ran offline. To upload the run: {sync_command(self.folder / layout.WANDB)}")
        print(f"The results are in {self.folder}", flush=True)
        return result


@typed
def build(overrides: Sequence[str], *, config_dirs: Sequence[str | os.PathLike[str]] = ()) -> Experiment:
    """Return the experiment that `flight train` would run with the same words.

    Its settings are checked now, but no data are read yet.

    ```python
    result = flight.build(["experiment=quickstart", "rounds=2"]).fit()
    ```

    Args:
        overrides: The settings as the command takes them, with one `KEY=VALUE` in each entry.
        config_dirs: Folders with config files of your own, as for `--config-dir`.
    """
    settings = load_settings(words.parse(overrides), Catalogue(config_dirs))
    return Experiment(settings, run_folder(settings))


def tell(text: str) -> None:
    """Print a line about the run's course once, however many ranks there are."""
    if find_ranks().rank == 0:
        print(text, file=sys.stderr, flush=True)
