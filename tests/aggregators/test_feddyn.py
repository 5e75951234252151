import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning import LightningModule
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from flight import Callback, Federation, LocalTraining, SetupError
from flight.aggregators import FedAvg, FedDyn, FedProx
from flight.aggregators.feddyn import DRIFT
from flight.samplers import Multinomial
from tests.references import cases
from tests.scripted import Cohorts, Lose, Point, Tolerate, Watch, close, last, scripted, sending, vector


def drifts(round):
    states = [round.run.store.get(client) or {} for client in range(round.run.plan.clients)]
    return torch.stack([state.get(DRIFT, torch.zeros_like(round.weights.flat)) for state in states])


def watch_state():
    def look(round):
        aggregator = round.run.plan.aggregator
        return aggregator.h, drifts(round), aggregator.evaluated_weights(None, round.run)

    return Watch(look)


class Quadratic(LightningModule):
    """A batch is (curvatures, centres), the same in every row."""

    def __init__(self, start):
        super().__init__()
        self.w = nn.Parameter(vector(start))

    def training_step(self, batch, batch_idx):
        return batch[0][0].dot((self.w - batch[1][0]).square()) / 2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def solve(case, method, rounds):
    """The server's weights after each round."""
    assert case["lr"] == 0.1
    aggregator = {
        "feddyn": FedDyn(case["alpha"], size_weighted=case["feddyn_size_weighted"]),
        "fedprox": FedProx(case["fedprox_mu"]),
        "fedavg": FedAvg(),
    }[method]
    data = [
        TensorDataset(vector(curvature).repeat(size, 1), vector(centre).repeat(size, 1))
        for curvature, centre, size in zip(case["curvatures"], case["centres"], case["sizes"], strict=True)
    ]
    cohorts, watch = case["participants_per_round"], Watch()
    Federation(
        Quadratic(case["initial_global_weights"]),
        data,
        aggregator=aggregator,
        callbacks=[watch],
        local=LocalTraining(steps=case["local_steps"], batch_size=2, loop="lean"),
        progress=False,
        **({} if cohorts == "all" else {"sampler": Cohorts(cohorts)}),
    ).fit(rounds=rounds)
    return [weights.flat for weights in watch.weights]


@cases("feddyn", "quadratic")
def test_feddyn_reaches_the_joint_optimum_of_quadratic_clients(case):
    path = solve(case, "feddyn", 66 if case["participants_per_round"] != "all" else 28)
    close(path[2], case["feddyn"]["global_after_3_rounds"])
    assert (path[-1] - vector(case["optimum"])).norm() < case["feddyn_must_be_within"]


@cases("feddyn", "quadratic")
@pytest.mark.parametrize("method", ["fedavg", "fedprox"])
def test_the_baselines_follow_the_reference_on_quadratic_clients(case, method):
    close(solve(case, method, 3)[-1], case[method]["global_after_3_rounds"])


@pytest.mark.slow
@cases("feddyn", "quadratic")
@pytest.mark.parametrize("method", ["feddyn", "fedavg", "fedprox"])
def test_the_whole_reference_runs_end_where_they_should(case, method):
    close(solve(case, method, case["num_rounds"])[-1], case[method]["final_global"])


@cases("feddyn", "server_rounds")
@pytest.mark.parametrize("eval_model", ["round_mean", "all_mean", "server"])
def test_the_server_and_the_drifts_follow_the_reference(case, eval_model):
    rounds, watch = case["rounds"], watch_state()

    def play(round, client):
        entry = rounds[round - 1]
        return {"w": entry["client_weights"][entry["participants"].index(client)]}

    result = scripted(
        play,
        [2 + 3 * client for client in range(case["num_clients"])],
        case["initial_global_weights"],
        rounds=len(rounds),
        aggregator=FedDyn(case["alpha"], eval_model=eval_model),
        sampler=Cohorts([entry["participants"] for entry in rounds]),
        callbacks=[watch],
    )
    key = "global_weights" if eval_model == "server" else eval_model
    for entry, weights, (h, drift, evaluated) in zip(rounds, watch.weights, watch.seen, strict=True):
        close(weights.flat, entry["global_weights"])
        close(h, entry["server_state_h"])
        close(drift, entry["client_drift_s"])
        close(evaluated.flat, entry[key])
    close(result.model.w, rounds[-1][key])
    assert last(result, "feddyn/eval_model") == eval_model


class Softmax(LightningModule):
    def __init__(self, case):
        super().__init__()
        self.w = nn.Parameter(vector(case["global_weights"]))
        self.lr, self.weight_decay = case["lr"], case["weight_decay"]

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(batch[0] @ self.w.T, batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr, weight_decay=self.weight_decay)


class StartWithDrift(Callback):
    def __init__(self, drift):
        self.drift = drift

    def on_round_start(self, round):
        round.run.store.put(0, "own", {DRIFT: vector(self.drift).flatten()})


def visit_once(case, aggregator, loop, steps):
    watch = Watch(drifts)
    result = Federation(
        Softmax(case),
        [TensorDataset(vector(case["inputs"]), torch.tensor(case["labels"]))],
        aggregator=aggregator,
        callbacks=[StartWithDrift(case["client_drift_s_before"]), watch],
        local=LocalTraining(steps=steps, batch_size=4, clip_norm=case["max_grad_norm"], loop=loop),
        progress=False,
    ).fit(rounds=1)
    return result, watch.seen[0].view(3, 2)


@cases("feddyn", "client_steps")
@pytest.mark.parametrize("loop", ["lean", "lightning"])
def test_a_client_steps_as_in_the_authors_code(case, loop):
    result, _ = visit_once(case, FedProx(case["fedprox_mu"]), loop, case["steps"])
    close(result.model.w, case["fedprox_weights"])
    if "feddyn_weights" in case:
        result, drift = visit_once(case, FedDyn(case["alpha"]), loop, case["steps"])
        close(result.model.w, case["feddyn_weights"])
        close(drift, case["client_drift_s_after"])


@cases("feddyn", "client_steps")
def test_the_penalty_is_clipped_with_the_gradient_and_logged_apart_from_the_loss(case):
    model, alpha, drift = Softmax(case), 40.0, vector(case["client_drift_s_before"])
    loss = model.training_step((vector(case["inputs"]), torch.tensor(case["labels"])), 0)
    (loss + alpha * (drift * model.w).sum()).backward()
    assert nn.utils.clip_grad_norm_(model.parameters(), case["max_grad_norm"]) > case["max_grad_norm"]
    model.configure_optimizers().step()
    delta = model.w.detach() - vector(case["global_weights"])

    result, _ = visit_once(case, FedDyn(alpha), "lean", steps=1)
    close(result.model.w, model.w)
    assert last(result, "train/loss") == pytest.approx(loss.item())
    penalty = alpha * (drift * delta).sum() + alpha / 2 * delta.square().sum()
    assert last(result, "train/penalty") == pytest.approx(penalty.item())


@settings(derandomize=True, database=None, deadline=None, max_examples=20)
@given(
    alpha=st.floats(0.001, 10),
    sizes=st.lists(st.integers(2, 30), min_size=3, max_size=6),
    size_weighted=st.booleans(),
    spoilt=st.sets(st.tuples(st.integers(1, 4), st.integers(0, 5))),
    lost=st.sets(st.integers(0, 5), max_size=1),
    seed=st.integers(0, 2**20),
)
def test_h_is_minus_alpha_times_the_mean_drift(alpha, sizes, size_weighted, spoilt, lost, seed):
    deltas = torch.randn(5, 6, 2, generator=torch.Generator().manual_seed(seed))
    for round, client in spoilt:
        deltas[round, client, 0] = math.nan
    watch = watch_state()
    scripted(
        lambda round, client: {"delta": deltas[round, client]},
        sizes,
        [0.0, 0.0],
        rounds=4,
        aggregator=FedDyn(alpha, size_weighted),
        sampler=Multinomial(),
        clients_per_round=3,
        callbacks=[Tolerate(), Lose(lost), watch],
        seed=seed,
    )
    assert len(watch.seen) == 4
    for h, drift, _ in watch.seen:
        close(h, -alpha * drift.mean(dim=0))


@pytest.mark.parametrize(("eval_model", "variance"), [("round_mean", 5), ("server", 5), ("all_mean", 4)])
def test_buffers_and_frozen_parameters_are_averaged_and_never_corrected(eval_model, variance):
    def play(round, client):
        return {"delta": [1.0], "variance": [1, 5, 9][client], "counter": [3, 7, 2][client], "frozen": 1}

    watch, aggregator = Watch(), FedDyn(eval_model=eval_model)
    result = scripted(
        play, [2, 2, 50, 2], [0.0], aggregator=aggregator, sampler=Cohorts([[0, 1, 2]]), callbacks=[watch]
    )
    assert {name: value.item() for name, value in watch.weights[0].items()} == pytest.approx(
        {"w": 1.75, "frozen": 1, "variance": 5, "counter": 7}
    )
    assert (result.model.variance.item(), result.model.counter.item()) == (variance, 7)


def test_clients_start_from_the_servers_weights_and_buffers():
    def play(round, client):
        return {"delta": [1.0], "variance": [1, 9][client]} if round == 1 else {}

    result = scripted(play, 2, [0.0], rounds=2, aggregator=FedDyn(), sampler=Cohorts([[0, 1], [0]]))
    close(result.model.w, [2.0])
    assert result.model.variance.item() == 5


def test_the_mean_is_over_the_updates_that_arrive():
    result = scripted(lambda *_: {}, 3, [6.0], aggregator=FedDyn(), callbacks=[Lose([1])])
    assert result.model.w.item() == 6


def test_a_round_without_updates_changes_nothing():
    def play(round, client):
        return {"delta": [1.0 if round == 1 else math.nan]}

    watch = watch_state()
    scripted(play, 2, [0.0], rounds=2, aggregator=FedDyn(), callbacks=[Tolerate(), watch])
    (h, drift, evaluated), (later_h, later_drift, later_evaluated) = watch.seen
    assert torch.equal(h, later_h)
    assert torch.equal(drift, later_drift)
    assert evaluated.flat.item() == later_evaluated.flat.item() == 1
    assert torch.equal(watch.weights[0].flat, watch.weights[1].flat)


def test_a_parameter_that_moves_without_an_optimiser_is_refused():
    class Follower(Point):
        def __init__(self):
            super().__init__([0.0])
            self.frozen.requires_grad_(True)

        def on_train_batch_end(self, *_):
            self.frozen.data += 1

    local = LocalTraining(steps=1, loop="lean")
    with pytest.raises(SetupError, match=r"frozen changes without an optimiser.*requires_grad_"):
        Federation(
            Follower(), [TensorDataset(torch.zeros(2))], aggregator=FedDyn(), local=local, progress=False
        ).fit(rounds=1)


@pytest.mark.parametrize(
    "wrong",
    [{"alpha": 0}, {"alpha": -1}, {"alpha": math.nan}, {"eval_model": "best"}, {"size_weighted": "no"}],
)
def test_wrong_settings_are_refused_by_name(wrong):
    with pytest.raises(SetupError, match=f"aggregator.{next(iter(wrong))}"):
        FedDyn(**wrong)


def test_fedprox_logs_its_penalty_and_averages_by_size():
    result = sending([[3.0, 4.0], [3.0, -4.0]], [10, 30], aggregator=FedProx(mu=0.5))
    close(result.model.w, [3.0, -2.0])
    assert last(result, "train/penalty") == pytest.approx(6.25)


@cases("feddyn", "client_steps")
def test_fedprox_without_a_pull_is_fedavg(case):
    ends = [visit_once(case, aggregator, "lean", steps=3)[0].model.w for aggregator in (FedProx(0), FedAvg())]
    assert torch.equal(*ends)


class Convolution(LightningModule):
    """With `mu`, it adds FedProx's penalty to its loss itself. The loss does not use `spare`."""

    def __init__(self, mu=0.0, optimizer=torch.optim.SGD):
        super().__init__()
        self.kernel = nn.Parameter(
            torch.linspace(-1, 1, 24).view(2, 3, 2, 2).to(memory_format=torch.channels_last)
        )
        self.spare = nn.Parameter(torch.linspace(-7, 7, 101))
        self.start, self.mu, self.kind = self.kernel.detach().clone(), mu, optimizer

    def training_step(self, batch, batch_idx):
        penalty = self.mu / 2 * (self.kernel - self.start).square().sum()
        return F.conv2d(batch[0], self.kernel).square().mean() + penalty

    def configure_optimizers(self):
        return self.kind(self.parameters(), lr=0.05)


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam])
def test_the_penalty_enters_once_a_step_as_it_would_through_autograd(optimizer):
    data = [TensorDataset(torch.randn(8, 3, 3, 3, generator=torch.Generator().manual_seed(0)))]
    local = LocalTraining(steps=4, batch_size=2, accumulate=2, loop="lean")
    by_rule, by_loss = (
        Federation(model, data, aggregator=aggregator, local=local, progress=False).fit(rounds=1).model
        for model, aggregator in (
            (Convolution(0, optimizer), FedProx(0.7)),
            (Convolution(0.7, optimizer), FedAvg()),
        )
    )
    torch.testing.assert_close(by_rule.kernel, by_loss.kernel)
    assert torch.equal(by_rule.spare, by_loss.spare)
