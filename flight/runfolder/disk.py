"""Whether a run's client state will fit on its disk."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from flight.core import Callback, ClientRule, Plan
from flight.core.weights import named_tensors
from flight.errors import SetupError


def bytes_per_client(plan: Plan, callbacks: Sequence[Callback]) -> int:
    tensors = named_tensors(plan.model)
    saved = plan.model.state_dict().keys()
    private = sum(t.nbytes for name, t in tensors.items() if name in saved and name not in plan.initial)
    optimizer = 2 * sum(t.nbytes for t in tensors.values() if t.requires_grad) * plan.local.keep_optimizer
    owners: list[Callback | ClientRule] = [*plan.rules, *callbacks]
    return private + optimizer + sum(owner.state_bytes(plan) for owner in owners)


def bytes_needed(plan: Plan, callbacks: Sequence[Callback]) -> int:
    """At the peak: every client that can be drawn, two rounds of older versions, and the server's files."""
    model = sum(tensor.nbytes for tensor in named_tensors(plan.model).values())
    versions = min(plan.clients + 2 * plan.clients_per_round, plan.clients_per_round * plan.rounds)
    final = plan.clients if plan.personal else 1
    return versions * bytes_per_client(plan, callbacks) + (4 + final) * model


def check_disk(plan: Plan, callbacks: Sequence[Callback], folder: Path | None, cache_bytes: int) -> None:
    if folder is None:  # only what the cache cannot hold is written, to a temporary folder
        visited = min(plan.clients, plan.clients_per_round * plan.rounds)
        needed = visited * bytes_per_client(plan, callbacks)
        needed, place = needed * (needed > cache_bytes), Path(tempfile.gettempdir())
    else:
        used = sum(path.stat().st_size for path in (folder / "checkpoints").rglob("*.safetensors"))
        needed, place = bytes_needed(plan, callbacks) - used, folder
    if needed > (free := shutil.disk_usage(place).free):
        raise SetupError(
            f"This run's state needs about {needed / 1e9:.2f} GB more in {place}, where {free / 1e9:.2f} GB are "
            "free. Free some space, put `output` on a larger disk, or use fewer clients or a smaller model."
        )
