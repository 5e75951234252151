import math
import random

import numpy as np
import pytest
import torch
from lightning import Trainer
from torch.utils.data import DataLoader, Dataset, TensorDataset

from flight import Callback, ClientRule, Federation, RunError, SetupError
from flight.aggregators import FedAvg, Local
from flight.models import MoCo
from tests.scripted import Cohorts, Watch, scripted
from tests.tiny import (
    Net,
    Spy,
    assert_same,
    copied,
    encoder_model,
    federation,
    outcome,
    pictures,
    points,
    under,
)

LOOPS = pytest.mark.parametrize("loop", ["lightning", "lean"])
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}


@pytest.mark.filterwarnings("ignore")
def test_one_client_for_one_round_equals_a_plain_trainer_on_the_same_batches():
    spy, options = Spy(), {"norm": True, "momentum": 0.9}
    result = federation(Net(**options), [22], rules=[spy], local={"epochs": 2, "loop": "lightning"}).fit(1)
    plain = Net(**options)
    Trainer(max_epochs=1, **QUIET).fit(plain, DataLoader(spy.batches[1, 0], batch_size=None))
    torch.testing.assert_close(result.model.state_dict(), plain.state_dict(), atol=1e-6, rtol=0)
    assert not torch.equal(plain.head.weight, Net().head.weight)


def test_fedavg_is_the_size_weighted_mean_of_the_trained_models():
    spy = Spy()
    result = federation(Net(norm=True), [10, 30], rules=[spy]).fit(1)
    small, large = spy.after[1, 0], spy.after[1, 1]
    for name, value in result.model.state_dict().items():
        expected = 0.25 * small[name] + 0.75 * large[name] if value.is_floating_point() else torch.tensor(7)
        torch.testing.assert_close(value, expected)


def test_statistics_of_0_and_4_on_clients_of_10_and_30_average_to_3_and_counters_stay_whole():
    model = scripted(
        lambda _, client: {"variance": [4.0 * client], "counter": 3 + client}, [10, 30], [0.0]
    ).model
    assert model.variance.item() == 3.0
    assert (model.counter.dtype, model.counter.item()) == (torch.int64, 4)


def test_statistics_can_stay_with_the_clients():
    spy = Spy()
    result = federation(
        Net(norm=True), rules=[spy], local={"keep_statistics": True}, test_data=points(9)
    ).fit(2)
    assert result.model is None
    for client in range(3):
        assert_same(spy.before[2, client]["body.1.running_mean"], spy.after[1, client]["body.1.running_mean"])
        assert_same(
            result.client_model(client).body[1].running_mean, spy.after[2, client]["body.1.running_mean"]
        )
    assert_same(spy.before[2, 0]["body.1.weight"], spy.before[2, 1]["body.1.weight"])


@LOOPS
@pytest.mark.parametrize(("budget", "steps"), [({"epochs": 2}, 6), ({"steps": 5}, 5)])
def test_every_round_does_the_whole_budget_on_other_batches(loop, budget, steps):
    spy = Spy()
    federation(sizes=[12], rules=[spy], local={**budget, "loop": loop}).fit(3)
    assert [len(spy.batches[round, 0]) for round in (1, 2, 3)] == [steps] * 3
    firsts = [spy.batches[round, 0][step][0].sum().item() for round in (1, 2, 3) for step in (0, 3)]
    assert len(set(firsts)) == 6
    epoch = torch.cat([x for x, _ in spy.batches[1, 0][:3]])
    assert_same(epoch.sort(dim=0).values, points(12).tensors[0].sort(dim=0).values)


@LOOPS
def test_a_client_first_drawn_late_uses_that_rounds_learning_rate(loop):
    spy, cohorts = Spy(), Cohorts([[0]] * 7 + [[1]] * 3)
    local = {"schedule": "cosine", "steps": 1, "loop": loop}
    result = federation(sizes=[4, 4], sampler=cohorts, rules=[spy], local=local).fit(10)
    rate = 0.1 * (1 + math.cos(math.pi * 7 / 10)) / 2
    model = Net()
    model.load_state_dict(spy.before[8, 1])
    model.training_step(spy.batches[8, 1][0], 0).backward()
    torch.testing.assert_close(spy.after[8, 1]["head.bias"], model.head.bias - rate * model.head.bias.grad)
    assert result.metrics["train/lr"][8] == pytest.approx(rate)


def test_momentum_survives_between_rounds_only_on_request():
    def final(rounds, steps, keep):  # every batch is the whole data set
        local = {"steps": steps, "batch_size": 8, "keep_optimizer": keep}
        return federation(Net(momentum=0.9), [8], local=local).fit(rounds).model.head.weight

    torch.testing.assert_close(final(3, 1, True), final(1, 3, False))
    assert not torch.allclose(final(3, 1, False), final(1, 3, False), atol=1e-4)


@pytest.mark.parametrize(
    ("drop_last", "expected"), [(True, [[20], [32], [32]]), (False, [[20], [32], [32, 2]])]
)
def test_small_clients_train_on_one_short_batch_and_never_on_one_example(drop_last, expected):
    spy = Spy()
    federation(
        Net(norm=True), [20, 33, 34], rules=[spy], local={"batch_size": 32, "drop_last": drop_last}
    ).fit(1)
    assert [[len(x) for x, _ in spy.batches[1, client]] for client in range(3)] == expected


def test_clients_that_could_take_no_step_are_refused():
    with pytest.raises(SetupError, match=r"client 0 has 0, client 1 has 1; Net needs batches of at least 2"):
        federation(Net(norm=True), [0, 1, 20]).fit(1)


def test_private_state_follows_the_client_through_absence_and_a_cache_of_nothing():
    spy, cohorts = Spy(), Cohorts([[0, 1], [2, 3], [1, 2], [0, 3]])
    model = encoder_model(MoCo, queue=10)
    federation(model, [4] * 4, pictures, sampler=cohorts, rules=[spy], cache_mb=0).fit(4)
    for client, earlier, later in ((0, 1, 4), (1, 1, 3), (2, 2, 3), (3, 2, 4)):
        assert_same(under("queue", spy.before[later, client]), under("queue", spy.after[earlier, client]))
        assert spy.before[later, client]["queue.pointer"] == 8
        assert_same(under("queue", spy.before[earlier, client]), copied(model.queue))
        assert_same(under("target", spy.before[later, client]), under("encoder", spy.before[later, client]))


def test_nothing_that_a_module_does_to_itself_reaches_the_next_client():
    class Messy(Net):
        def __init__(self):
            super().__init__(norm=True)
            self.count, self.seen, self.loose = 0, {"losses": []}, torch.zeros(1)
            self.generator = torch.Generator()

        def on_train_start(self):
            found.append((self.count, len(self.seen["losses"]), self.loose.item(), hasattr(self, "late")))
            assert self.body.training
            assert self.head.bias.requires_grad
            assert self.head.weight.grad is None
            draws.append(torch.rand(1, generator=self.generator).item())

        def on_train_end(self):
            self.count, self.late = self.count + 1, True
            self.seen["losses"].append(1)
            self.loose += 1
            self.body.eval()
            self.head.bias.requires_grad_(False)
            self.head.weight.data = self.head.weight.data * 1

    found, draws = [], []
    messy = federation(Messy()).fit(2)
    assert found == [(0, 0, 0.0, False)] * 6
    assert len(set(draws)) == 6
    assert_same(outcome(messy), outcome(federation(Net(norm=True)).fit(2)))


def test_extra_state_stays_with_its_client():
    class Counting(Net):
        steps = 0

        def on_train_batch_end(self, *_):
            self.steps += 1

        def on_train_end(self):
            self.log("steps", float(self.steps))

        def get_extra_state(self):
            return {"steps": self.steps}

        def set_extra_state(self, state):
            self.steps = state["steps"]

    last = federation(Counting()).fit(2).metrics.iloc[-1]
    assert [last[f"client/{client}/train/steps"] for client in range(3)] == [6, 10, 4]


def test_stand_alone_clients_exchange_nothing():
    spy = Spy()
    result = federation(aggregator=Local(), rules=[spy], test_data=points(30)).fit(2)
    for client in range(3):
        assert_same(spy.before[2, client], spy.after[1, client])
        assert_same(copied(result.client_model(client)), spy.after[2, client])
    assert result.metrics["bytes/total"].tolist() == [0, 0, 0]


def test_traffic_counts_the_shared_tensors_each_way():
    metrics = federation(clients_per_round=2).fit(3).metrics
    each = 2 * 4 * (4 * 6 + 6 + 6 * 3 + 3)
    assert metrics["bytes/down"][1:].tolist() == metrics["bytes/up"][1:].tolist() == [each] * 3
    assert metrics["bytes/total"].tolist() == [0, 2 * each, 4 * each, 6 * each]


class Spoil(ClientRule):
    def on_send(self, model, visit):
        visit.state["visits"] = visit.state.get("visits", 0) + 1
        if (visit.round, visit.client) == (2, 1):
            model.head.bias.fill_(math.nan)


def test_a_nan_names_its_client_and_round():
    with pytest.raises(RunError, match="Client 1 returned NaN or infinity in round 2"):
        federation(rules=[Spoil()]).fit(3)


def test_an_excluded_nan_leaves_shared_and_private_state_clean():
    spy = Spy()
    watch = Watch(lambda round: [round.run.store.get(client)["visits"] for client in range(3)])
    result = federation(rules=[Spoil(), spy], callbacks=[watch], non_finite="exclude").fit(2)
    assert watch.seen[-1] == [2, 1, 2]
    expected = 0.6 * spy.after[2, 0]["head.bias"] + 0.4 * spy.after[2, 2]["head.bias"]
    torch.testing.assert_close(result.model.head.bias.detach(), expected)
    assert result.metrics["updates/rejected_clients"][2] == [1]


def test_monitoring_changes_no_weight():
    def weights(**options):
        return copied(federation(Net(norm=True, dropout=0.3), **options).fit(3).model)

    data = {
        "test_data": points(9),
        "knn_data": (points(20), points(9, 1)),
        "validation_data": [points(5)] * 3,
    }
    assert_same(weights(), weights(**data))
    assert_same(weights(), weights(**data, evaluate_every=2))


def test_the_first_and_the_last_round_are_always_evaluated():
    metrics = federation(test_data=points(9), evaluate_every=3).fit(4).metrics
    assert metrics.dropna(subset="test/top1")["round"].tolist() == [0, 3, 4]


def test_the_seed_decides_the_result_and_nothing_else_does():
    def run(seed, noise):
        made = federation(Net(dropout=0.3), [8] * 6, clients_per_round=2, seed=seed)
        torch.manual_seed(noise)
        return made.fit(3)

    assert_same(outcome(run(0, 1)), outcome(run(0, 2)))
    assert (
        run(0, 1).metrics["sampling/clients"][1:].tolist()
        != run(1, 1).metrics["sampling/clients"][1:].tolist()
    )


def test_fit_leaves_the_users_module_and_generators_alone():
    model = Net()
    made, before = (
        federation(model, threads=2),
        (copied(model), torch.get_rng_state(), torch.get_num_threads()),
    )
    states = random.getstate(), np.random.get_state()[1].tolist()
    made.fit(1)
    assert_same(before, (copied(model), torch.get_rng_state(), torch.get_num_threads()))
    assert states == (random.getstate(), np.random.get_state()[1].tolist())


def test_a_second_fit_without_a_folder_starts_clean():
    class Drifting(FedAvg):
        def __init__(self):
            self.rounds = 0

        def aggregate(self, updates, round):
            self.rounds += 1
            return super().aggregate(updates, round).step(torch.full_like(round.weights.flat, self.rounds))

        def state_dict(self):
            return {"rounds": self.rounds}

        def load_state_dict(self, state):
            self.rounds = state["rounds"]

    made = federation(aggregator=Drifting())
    assert_same(outcome(made.fit(2)), outcome(made.fit(2)))


def test_any_map_style_data_set_trains_like_its_tensors():
    class Items(Dataset):
        def __init__(self, size, seed):
            self.inner = points(size, seed)

        def __len__(self):
            return len(self.inner)

        def __getitem__(self, index):
            return self.inner[index]

    assert_same(copied(federation(make=Items).fit(2).model), copied(federation().fit(2).model))


def test_messages_and_queries_reach_the_right_client():
    class Echo(ClientRule):
        def on_receive(self, model, visit):
            visit.state["heard"] = visit.messages["word"]

        def on_query(self, model, visit):
            model.head.bias.fill_(99)
            return visit.state["heard"] + visit.messages["query"]

    class Talk(Callback):
        echo = Echo()

        def rules(self):
            return [self.echo]

        def on_round_start(self, round):
            for client in round.cohort:
                round.send(client, "word", 10 * client)

        def on_round_end(self, round):
            round.log("answers", [answer for _, answer in round.query(self.echo, [2, 0], round.number)])

    result = federation(callbacks=[Talk()]).fit(2)
    assert result.metrics["answers"][2] == [22, 2]
    assert_same(copied(result.model), copied(federation().fit(2).model))


def test_a_fraction_that_rounds_to_no_client_selects_one():
    assert federation(clients_per_round=0.01).fit(1).metrics["sampling/distinct"][1] == 1


def wider_for_client_1(client):
    model = Net()
    model.head = torch.nn.Linear(6, 3 + client)
    return model


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clients_per_round": 20}, "there are 3 clients"),
        ({"model": wider_for_client_1}, r"head.weight has shape \(3, 6\), but in client 1's module"),
        ({"model": torch.nn.Linear(2, 2)}, "not a LightningModule"),
        ({"model": Net}, "give a LightningModule"),
        ({"aggregator": FedAvg}, "instance of flight.Aggregator"),
        ({"callbacks": [FedAvg()]}, "pass it as aggregator="),
        ({"make": lambda size, seed: DataLoader(points(size), None)}, "batch_size=None"),
        ({"validation_data": [points(4)]}, "one for each client"),
        ({"precision": "16-mixed"}, "needs a GPU"),
        ({"local": {"epochs": 1, "steps": 1}}, "only one of them"),
        ({"local": {"schedule": "cosine", "schedule_rounds": 1}}, "learning rate is zero"),
    ],
)
def test_what_cannot_work_is_refused_and_leaves_no_folder(options, message, tmp_path):
    with pytest.raises(SetupError, match=message):
        federation(**options, output=tmp_path / "run").fit(2)
    assert not (tmp_path / "run").exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_an_absent_gpu_is_refused():
    with pytest.raises(SetupError, match="accelerator=cuda"):
        federation(accelerator="cuda").fit(1)


def test_one_data_set_in_place_of_a_list_is_refused():
    with pytest.raises(SetupError, match="one data set for each client"):
        Federation(Net(), TensorDataset(torch.zeros(3)))


@pytest.mark.parametrize("budget", ["epochs", "steps"])
def test_numpy_integers_are_a_budget_like_any_other(budget):
    def trained(kind):
        local = {budget: kind(2), "batch_size": kind(4), "accumulate": kind(2), "loop": "lightning"}
        return federation(local=local | {"clip_norm": kind(1)}).fit(1).model.state_dict()

    assert_same(trained(np.int64), trained(int))
