"""What `flight inspect` reports."""

from collections.abc import Iterator
from io import BytesIO
from pathlib import Path

import pandas as pd
import torch

from flight.core import Plan
from flight.data import ImageSet, Partition
from flight.data.checks import printable
from flight.data.pictures import pairs_figure, partition_figure
from flight.errors import SetupError
from flight.errors.limits import memory
from flight.experiment.experiment import Experiment
from flight.experiment.memory import estimate_memory
from flight.experiment.parts import Settings, build_augment
from flight.files import write_atomic
from flight.runfolder.disk import bytes_needed


def inspect_experiment(experiment: Experiment, pictures: Path) -> Iterator[str]:
    settings, clients = experiment.settings, experiment.clients
    yield from (told := list(clients.report))
    federation = experiment.federation
    yield from clients.report[len(told) :]
    with clients.reported():
        run = federation.check(settings["rounds"])
    plan = run.plan
    yield f"\n{_table(plan, clients.partition)}\n"

    count = sum(parameter.numel() for parameter in plan.model.parameters())
    sent = plan.aggregator.weights_for(0, run)
    traffic = 2 * plan.clients_per_round * sent.nbytes
    yield f"Model: {type(plan.model).__name__} with {count:,} parameters, of which {len(sent.flat):,} are sent."
    yield f"Traffic: about {_size(traffic)} a round, both ways, and {_size(traffic * plan.rounds)} in all."
    yield f"Disk: up to about {_size(bytes_needed(plan))} for checkpoints and final weights."
    yield _memory(plan, settings, run.device)

    figures = {}
    if clients.partition is not None:
        figures["partition.png"] = partition_figure(clients.partition)
    if isinstance(clients.train[0], ImageSet):
        figures["pairs.png"] = pairs_figure(clients.train[0], build_augment(settings), settings["seed"])
    for name, figure in figures.items():
        figure.savefig(content := BytesIO(), format="png")
        try:
            write_atomic(pictures / name, content.getvalue())
        except OSError as error:
            raise SetupError(f"Cannot write to {pictures}: {error.strerror}. Set --pictures.") from error
        yield f"Saved {pictures / name}"


def _memory(plan: Plan, settings: Settings, device: torch.device) -> str:
    need = estimate_memory(plan, settings["workers"], settings["cache_mb"] * 2**20)
    batch = f"a training batch of {need.batch}" if need.training >= need.scoring else "a batch that is scored"
    text = (
        f"Memory: about {_size(need.peak)} at the peak, of which {_size(need.activations)} are for {batch}, "
        f"{_size(need.weights)} for weights and client state, and {_size(need.images)} for images."
    )
    if not need.training:
        text += " That leaves out a training batch, as the module's step does not run without a Trainer."
    if device.type != "cpu":
        return f"{text} Batches and most weights lie on the GPU."
    if need.peak > memory():
        text += (
            f"\nWarning: this machine has {_size(memory())}. Lower local.batch_size, data.size or workers."
        )
    return text


def _table(plan: Plan, partition: Partition | None) -> str:
    """Clients by classes. A large table shows its first and last rows and columns."""
    table = pd.DataFrame(index=range(plan.clients))
    if partition is not None:
        names, classes = (list(map(printable, words)) for words in (partition.names, partition.classes))
        table = pd.DataFrame(partition.counts, index=names, columns=classes)
    table.insert(0, "total", plan.sizes, allow_duplicates=True)
    return table.rename_axis(columns="client").to_string(max_rows=40, max_cols=21)


def _size(count: float) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
