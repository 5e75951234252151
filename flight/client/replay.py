"""Steps that are captured once as CUDA graphs, checked, and then replayed without Python.

Without a GPU, a "graph" is the function that would have been captured, with all that it held at the time.
So a step that reads something stale goes wrong, and is caught, in the same way.
"""

import gc
import pickle
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from flight.client.snapshot import Snapshot
from flight.core import seeding
from flight.core.copying import scratch_names
from flight.core.recorder import Tape
from flight.errors import SetupError

MOST_GRAPHS = 8  # further kinds of step run eagerly
PATIENCE = 3  # a kind of step that may be rare is captured when it comes for the third time
LOOSE = (
    0.1  # without deterministic kernels, the share of a step's length by which a replay may differ from it
)


class When(NamedTuple):
    """Numbers for a slot's present visit and its epoch, and whether the visit is about to end."""

    visit: int
    epoch: int
    ending: bool


@dataclass
class Step:
    """One optimiser step.

    Attributes:
        run: Takes the step on some batches, in the optimiser's capturable form if its second argument is true.
        state: Reaches every tensor that the step changes.
        key: All that the step depends on besides tensors' values and the batches' shapes.
        common: Whether this kind of step is sure to recur.
    """

    run: Callable[[Any, bool], Tape]
    batches: Any
    model: Any
    state: list[Any]
    key: Hashable
    when: When
    common: bool

    def snapshot(self) -> Snapshot:
        return Snapshot([self.model, *self.state], managed=[self.model._trainer])

    def refuse(self, problem: str) -> NoReturn:
        raise SetupError(
            f"A step of {type(self.model).__name__} and its rules cannot be replayed: {problem}. "
            "Use local.loop=lean, or mend that."
        )


class Replays:
    """The graphs of one slot. They never run at the same time, so they share their memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs: dict[Hashable, _Graph] = {}
        self._seen: Counter[Hashable] = Counter()
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None

    def take(self, step: Step) -> Tape:
        """What the step logged. The next step overwrites those tensors."""
        leaves, _ = tree_flatten(step.batches)
        if odd := [type(leaf).__name__ for leaf in leaves if not isinstance(leaf, Tensor | None)]:
            step.refuse(f"its batches hold a {odd[0]}, and a graph takes only tensors")
        tensors = [leaf for leaf in leaves if leaf is not None]
        key = (step.key, *((tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors))
        if key not in self._graphs:
            if len(self._graphs) == MOST_GRAPHS or not (step.common or self._recurs(key)):
                return step.run(step.batches, False)
            self._graphs[key] = _Graph(step, self._device, self._pool)
        return self._graphs[key].take(step, tensors)

    def _recurs(self, key: Hashable) -> bool:
        if len(self._seen) > 1000:
            self._seen.clear()
        self._seen[key] += 1
        return self._seen[key] >= PATIENCE


class _Graph:
    def __init__(self, step: Step, device: torch.device, pool: Any) -> None:
        self._device, self._run = device, step.run  # which keeps alive all that the graph reads
        self._leaves, self._structure = tree_flatten(_copied(step.batches))
        self._inputs = [leaf for leaf in self._leaves if leaf is not None]
        self._replays = self._epochs = self._visits = 0
        self._last = When(-1, -1, False)
        before, generators = step.snapshot(), seeding.get_states(device)
        self._warm_up(step, before)
        self._graph = torch.cuda.CUDAGraph() if device.type == "cuda" else None
        if self._graph is not None:
            self._capture(step, self._graph, pool)
        before.restore()
        seeding.set_states(generators, device)

    def _warm_up(self, step: Step, before: Snapshot) -> None:
        """Two eager steps choose the kernels, and show whether all that lasts keeps its address."""
        tensors = [*step.model.named_parameters(), *step.model.named_buffers()]
        addresses = [tensor.data_ptr() for _, tensor in tensors]
        for _ in range(2):
            step.run(_copied(step.batches), True)
            moved = [name for (name, t), old in zip(tensors, addresses, strict=True) if t.data_ptr() != old]
            if changed := moved + before.changed(but=scratch_names(step.model)):
                step.refuse(f"it assigns to {changed[0]}, where a replay can only change tensors in place")

    def _capture(self, step: Step, graph: "torch.cuda.CUDAGraph", pool: Any) -> None:
        stream = torch.cuda.current_stream()
        own = None if stream == torch.cuda.default_stream() else stream
        gc.collect()  # an earlier run's graphs must not be destroyed during the capture
        collecting = gc.isenabled()
        gc.disable()
        try:  # another thread may be copying a checkpoint from the device
            with torch.cuda.graph(graph, pool, own, capture_error_mode="thread_local"):
                self._tape = step.run(tree_unflatten(self._leaves, self._structure), True)
        except torch.OutOfMemoryError:
            step.refuse("the GPU has no room for its graph beside those of the other local.lanes")
        except RuntimeError as error:
            first = error.__context__ or error
            step.refuse(
                f"CUDA refused to capture it, as it does when a value is read ({str(first).splitlines()[0]})"
            )
        finally:
            if collecting:
                gc.enable()

    def take(self, step: Step, tensors: list[Tensor]) -> Tape:
        if not self._is_checked(step.when):
            return self._replay(tensors)
        before, generators = step.snapshot(), seeding.get_states(self._device)
        eager = self._outcome(step.run(_copied(step.batches), False), before)
        before.restore()
        seeding.set_states(generators, self._device)
        tape = self._replay(tensors)
        if difference := self._difference(eager, self._outcome(tape, before), before):
            step.refuse(
                f"its replay and an eager step differ in {difference}. A replayed step must not depend on Python "
                "values that change, such as batch_idx or the round, nor on tensors made anew for each visit"
            )
        return tape

    def _is_checked(self, when: When) -> bool:
        """Replays 1, 2, 16, 256 and so on are, both ends of such visits, and the start of the second epoch."""
        new_visit, new_epoch = when.visit != self._last.visit, when[:2] != self._last[:2]
        self._last = when
        self._replays += 1
        self._epochs += new_epoch
        self._visits += new_visit
        at_an_end = (new_visit or when.ending) and _is_sampled(self._visits)
        return _is_sampled(self._replays) or at_an_end or (new_epoch and self._epochs == 2)

    def _replay(self, tensors: list[Tensor]) -> Tape:
        for own, tensor in zip(self._inputs, tensors, strict=True):
            own.copy_(tensor)
        if self._graph is None:
            return self._run(tree_unflatten(self._leaves, self._structure), True)
        self._graph.replay()
        return self._tape

    def _outcome(self, tape: Tape, before: Snapshot) -> tuple[list[Tensor], list[Tensor], bytes]:
        states = [
            state.tolist() if isinstance(state, Tensor) else state
            for state in seeding.get_states(self._device)
        ]
        logged = [torch.as_tensor(entry.value).clone() for entry in tape.entries]
        return [tensor.clone() for tensor, _ in before.tensors()], logged, pickle.dumps(states)

    def _difference(self, eager: Any, replayed: Any, before: Snapshot) -> str | None:
        if eager[2] != replayed[2]:
            return "the random numbers that they draw"
        if self._graph is not None and not torch.are_deterministic_algorithms_enabled():
            start = [value for _, value in before.tensors()]
            apart = _distance(eager[0], replayed[0]) > LOOSE * _distance(eager[0], start)
            return "the weights" if apart else None
        for what, a, b in zip(("the weights", "what they log"), eager, replayed, strict=False):
            if len(a) != len(b) or not all(map(_same_bits, a, b)):
                return what
        return None


def _is_sampled(number: int) -> bool:
    return number == 2 or (number.bit_count() == 1 and number.bit_length() % 4 == 1)


def _copied(batches: Any) -> Any:
    leaves, structure = tree_flatten(batches)
    return tree_unflatten([None if leaf is None else leaf.clone() for leaf in leaves], structure)


def _same_bits(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a, b) or torch.allclose(a, b, rtol=0, atol=0, equal_nan=True)


def _distance(a: list[Tensor], b: list[Tensor]) -> float:
    pairs = ((x, y) for x, y in zip(a, b, strict=True) if x.is_floating_point())
    return sum(float((x - y).double().square().sum()) for x, y in pairs) ** 0.5
