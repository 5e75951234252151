"""Whether a run's client state will fit on its disk."""

import tempfile
from pathlib import Path

from flight.core import Plan
from flight.core.weights import named_tensors
from flight.errors import SetupError
from flight.files import free_space
from flight.runfolder.layout import CHECKPOINTS


def bytes_per_client(plan: Plan) -> int:
    tensors = named_tensors(plan.model)
    saved = plan.model.state_dict().keys() - plan.frozen
    private = sum(t.nbytes for name, t in tensors.items() if name in saved and name not in plan.initial)
    optimizer = 2 * sum(t.nbytes for t in tensors.values() if t.requires_grad) * plan.local.keep_optimizer
    return private + optimizer + sum(owner.state_bytes(plan) for owner in (*plan.rules, *plan.callbacks))


def bytes_needed(plan: Plan) -> int:
    """At the peak: every client that can be drawn, two rounds of older versions, and the server's files."""
    model = sum(tensor.nbytes for tensor in named_tensors(plan.model).values())
    versions = min(plan.clients + 2 * plan.clients_per_round, plan.clients_per_round * plan.rounds)
    final = plan.clients if plan.personal else 1
    unsent = sum(plan.model.get_parameter(name).nbytes for name in plan.frozen)  # kept once, as they began
    return versions * bytes_per_client(plan) + (4 + final) * model - 3 * unsent


def check_disk(plan: Plan, folder: Path | None, cache_bytes: int) -> None:
    if folder is None:  # only what the cache cannot hold is written, to a temporary folder
        visited = min(plan.clients, plan.clients_per_round * plan.rounds)
        needed = visited * bytes_per_client(plan)
        needed, place = needed * (needed > cache_bytes), Path(tempfile.gettempdir())
    else:
        used = sum(path.stat().st_size for path in (folder / CHECKPOINTS).rglob("*.safetensors"))
        needed, place = bytes_needed(plan) - used, folder
    if needed > (free := free_space(place)):
        raise SetupError(
            f"This run's state needs about {needed / 1e9:.2f} GB more in {place}, where {free / 1e9:.2f} GB are "
            "free. Free some space, put `output` on a larger disk, or use fewer clients or a smaller model."
        )
