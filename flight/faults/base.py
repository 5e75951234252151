"""What the simulated faults have in common."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from flight.core import Callback, Round, Run, Update, seeding
from flight.core.sharing import scores_frozen_encoder
from flight.errors import SetupError, check_count


class Fault(Callback):
    """Makes a fixed set of clients faulty. They train as usual, and their buffers are left as trained.

    `clients` is a list of ids, or how many to choose. The choice depends on the seed alone, so runs that
    differ in the fault or in the aggregator have the same faulty clients.
    """

    expects_faults = True

    def __init__(self, clients: int | Sequence[int] = 1) -> None:
        self.clients = list(clients) if isinstance(clients, Sequence) else clients
        for number in self.clients if isinstance(self.clients, list) else [self.clients]:
            check_count("byzantine.clients", number, least=0)
        if isinstance(self.clients, list) and len(set(self.clients)) < len(self.clients):
            raise SetupError(f"byzantine.clients={self.clients}: name each client once.")

    def setup(self, run: Run) -> None:
        total = run.plan.clients
        if isinstance(self.clients, list):
            chosen, fits = self.clients, all(client < total for client in self.clients)
        else:
            order = seeding.rng(run.plan.seed, "faulty clients").permutation(total)
            chosen, fits = order[: self.clients].tolist(), self.clients <= total
        if not fits:
            raise SetupError(
                f"byzantine.clients={self.clients} with {total} clients: give a count of at most {total}, "
                f"or a list of ids from 0 to {total - 1}."
            )
        self.faulty = frozenset(chosen)
        if self.faulty and not run.plan.aggregator.weights_for(min(self.faulty), run):
            raise SetupError(
                f"Under {type(run.plan.aggregator).__name__} clients send nothing, so a faulty one reaches "
                "nobody. Set byzantine=none, or choose another aggregator."
            )
        if self.faulty and scores_frozen_encoder(run.plan.model):
            raise SetupError(
                "A fault changes trained parameters, and the encoder that is aggregated and scored has none, "
                "so the run would look robust. Use update.aggregate_encoder=online, or byzantine=none."
            )

    def on_round_start(self, round: Round) -> None:
        round.faulty |= self.faulty.intersection(round.present)
        round.log("byzantine/clients", sorted(round.faulty))

    def transform_updates(self, updates: Iterator[Update], round: Round) -> Iterator[Update]:
        for update in updates:
            faulty = update.client in self.faulty
            yield replace(update, delta=self.corrupt(update, round), faulty=True) if faulty else update

    def corrupt(self, update: Update, round: Round) -> Tensor:
        """Return what a faulty client sends in place of its delta. It is called for each such client's update.

        A fault whose clients collude, as under `ALIE` and `IPM`, uses `forge` instead.

        Args:
            update: The update from the client's honest training.
            round: The round in progress.
        """
        return update.delta
