import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.optim import SGD, Adam
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.data import TensorDataset

from flight import Callback, Federation, LocalTraining, SetupError
from flight.aggregators import FedNova, FedProxClient, Scaffold
from flight.aggregators.scaffold import CONTROL
from flight.client import trainer_loop
from flight.faults import ALIE, IPM, Gaussian, SignFlip
from flight.functional import fednova_steps
from flight.samplers import Multinomial
from tests.aggregators.test_feddyn import Quadratic
from tests.references import cases
from tests.scripted import Cohorts, Lose, Tolerate, Watch, close, vector
from tests.tiny import Net, assert_same, copied, federation, outcome

BOTH = pytest.mark.parametrize("kind", [Scaffold, FedNova])


class Graphed(Net):
    fastest_loop = "graph"


class Optimised(Net):
    def __init__(self, make):
        super().__init__()
        self.make = make

    def configure_optimizers(self):
        return self.make(self)


def watch_controls():
    def look(round):
        run, control = round.run, round.run.plan.aggregator.control
        states = [run.store.get(client) or {} for client in range(run.plan.clients)]
        return control, torch.stack([state.get(CONTROL, 0 * control) for state in states])

    return Watch(look)


class Spoil(Callback):
    expects_faults = True

    def transform_updates(self, updates, round):
        for update in updates:
            update.delta = update.delta * (torch.nan if update.client == round.number % 3 else 1)
            yield update


@pytest.mark.parametrize("size_weighted", [False, True])
@pytest.mark.parametrize("trouble", [Tolerate(), Lose([1]), Spoil()], ids=["none", "lost", "rejected"])
def test_the_servers_control_is_the_mean_of_all_clients_controls(size_weighted, trouble):
    watch, sizes = watch_controls(), (12, 20, 8, 16)
    options = {"sampler": Multinomial(), "clients_per_round": 3, "callbacks": [trouble, watch]}
    federation(Net(momentum=0.9), sizes, aggregator=Scaffold(0.7, size_weighted), **options).fit(4)
    shares = torch.tensor(sizes) / sum(sizes) if size_weighted else torch.full((4,), 0.25)
    for control, own in watch.seen:
        close(control, shares @ own, 1e-6)
    assert watch.seen[-1][0].abs().max() > 1e-3


def test_scaffolds_first_round_is_fedavg_for_equal_sizes_at_twice_the_traffic():
    ours, plain = (
        federation(Net(momentum=0.9), (12, 12, 12), **options).fit(1)
        for options in ({"aggregator": Scaffold()}, {})
    )
    torch.testing.assert_close(copied(ours.model), copied(plain.model))
    for key in ("bytes/up", "bytes/down"):
        assert ours.metrics[key][1] == 2 * plain.metrics[key][1]


class Heavy(Quadratic):
    def configure_optimizers(self):
        return SGD(self.parameters(), lr=0.01, momentum=0.9)


@cases("feddyn", "quadratic", but=("half_participation", "size_weighted"))
def test_scaffold_reaches_the_joint_optimum_under_momentum(case):
    pairs = zip(case["curvatures"], case["centres"], strict=True)
    data = [TensorDataset(vector(a).repeat(2, 1), vector(b).repeat(2, 1)) for a, b in pairs]
    local = LocalTraining(steps=10, batch_size=2, loop="lean")
    result = Federation(Heavy([0.0] * 3), data, aggregator=Scaffold(), local=local, progress=False).fit(50)
    close(result.model.w.detach(), case["optimum"], 1e-9)


class Slope(Heavy):
    def training_step(self, batch, batch_idx):
        return batch[0][0].dot(self.w)


@pytest.mark.parametrize("engine", [{"loop": "lightning"}, {"loop": "lean"}, {"stack": 2}])
def test_a_constant_gradient_becomes_the_clients_control_under_any_schedule(engine):
    slopes, watch = vector([[1, -2], [3, 5]]), watch_controls()
    local = LocalTraining(batch_size=2, accumulate=2, schedule="linear", warmup=0.3, **engine)
    data = [TensorDataset(slope.repeat(size, 1)) for slope, size in zip(slopes, (12, 16), strict=True)]
    options = {"local": local, "callbacks": [watch], "progress": False}
    Federation(Slope([0, 0]), data, aggregator=Scaffold(), **options).fit(3)
    for _, own in watch.seen:
        close(own, slopes)


class TwoSteps(Slope):
    def __init__(self, start):
        super().__init__(start)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for _ in range(2):
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            self.optimizers().step()


def test_each_manual_step_on_one_batch_counts():
    slopes, watch = vector([[1, -2], [3, 5]]), watch_controls()
    options = {"local": LocalTraining(batch_size=2), "callbacks": [watch], "progress": False}
    data = [TensorDataset(slope.repeat(4, 1)) for slope in slopes]
    Federation(TwoSteps([0, 0]), data, aggregator=Scaffold(), **options).fit(1)
    close(watch.seen[0][1], slopes)


@pytest.fixture
def loss_scaler(monkeypatch):
    """That of 16-mixed, on a CPU. It starts at 2^127, so a slope of 2^k overflows in its first k steps."""
    usual = trainer_loop.trainer_options

    def scaled(*arguments):
        options = {**usual(*arguments), "precision": None}
        options["plugins"].append(MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**127)))
        return options

    monkeypatch.setattr(trainer_loop, "trainer_options", scaled)


def overflowing(kind, aggregator, *callbacks):
    """Four steps for each client, of which the scaler skips none, two and all."""
    slopes = torch.tensor([[1.0, -1.0], [4.0, 1.0], [64.0, 1.0]])
    data = [TensorDataset(slope.repeat(4, 1)) for slope in slopes]
    local = LocalTraining(
        batch_size=4 if kind is Slope else 2, epochs=4 if kind is Slope else 1, loop="lightning"
    )
    options = {"local": local, "callbacks": callbacks, "accelerator": "cpu", "progress": False}
    return slopes, Federation(kind([0, 0]).float(), data, aggregator=aggregator, **options).fit(1).model.w


@pytest.mark.usefixtures("loss_scaler")
@pytest.mark.parametrize("kind", [Slope, TwoSteps])
def test_steps_that_the_loss_scaler_skips_do_not_count(kind):
    slopes, _ = overflowing(kind, Scaffold(), watch := watch_controls())
    torch.testing.assert_close(watch.seen[0][1], slopes * torch.tensor([[1], [1], [0]]))
    slopes, weights = overflowing(kind, FedNova())
    mean_steps = ((1 + 1.9 + 2.71 + 3.439) + (1 + 1.9) + 0) / 3
    torch.testing.assert_close(weights.detach(), -0.01 * mean_steps * (slopes[0] + slopes[1]) / 3)


def test_a_visit_at_rate_zero_leaves_the_controls():
    watch, local = watch_controls(), {"schedule": lambda done: float(done != 1)}
    with pytest.warns(UserWarning, match="Round 2 changed no weight"):
        federation(aggregator=Scaffold(), local=local, callbacks=[watch]).fit(2)
    assert_same(*watch.seen)


@BOTH
def test_buffers_get_fedavgs_mean(kind):
    watch = Watch()
    federation(Net(norm=True), aggregator=kind(), callbacks=[watch]).fit(2)
    name, updates = "body.1.running_var", watch.updates[-1].values()
    close(watch.weights[-1][name], sum(update.weight * update.buffers[name] for update in updates), 1e-6)


@BOTH
def test_a_round_without_updates_changes_nothing(kind):
    watch = Watch(lambda round: round.run.plan.aggregator.state_dict())
    options = {"sampler": Cohorts([[0, 1], [2]]), "callbacks": [Lose([2]), watch]}
    with pytest.warns(UserWarning, match="changed no weight"):
        federation(aggregator=kind(), **options).fit(2)
    assert_same(*watch.weights)
    assert_same(*watch.seen)


@BOTH
@pytest.mark.parametrize("fault", [SignFlip, Gaussian, ALIE, IPM])
def test_faults_change_the_deltas_and_leave_the_replies(kind, fault):
    honest, faulty = Watch(), Watch()
    for callbacks in ([honest], [fault([0]), faulty]):
        federation(aggregator=kind(), callbacks=callbacks).fit(1)
    assert not faulty.weights[0].flat.equal(honest.weights[0].flat)
    assert_same(faulty.updates[0][0].replies, honest.updates[0][0].replies)


def test_fednova_with_equal_steps_is_fedavg_and_its_reply_is_free():
    def run(**options):
        parts = {"sampler": Multinomial(), "local": {"steps": 3}, **options}
        return outcome(federation(Net(norm=True, momentum=0.9), **parts).fit(3))

    assert_same(run(aggregator=FedNova()), run())


def test_fednova_steps_sums_the_momentums_series():
    assert [fednova_steps(0, 0.9), fednova_steps(7), fednova_steps(3, 0.5)] == [0, 7, 1 + 1.5 + 1.75]
    for wrong in ((-1, 0.0), (1.5, 0.0), (2, 1.5)):
        with pytest.raises(SetupError):
            fednova_steps(*wrong)


@BOTH
def test_the_loops_agree_in_every_bit_and_a_stack_up_to_rounding(kind):
    def run(**local):
        parts = {"aggregator": kind(), "rules": [FedProxClient(0.1)], "clients_per_round": 3}
        local = {"schedule": "cosine", "clip_norm": 1.0, **local}
        return outcome(federation(Graphed(momentum=0.9), (12, 20, 8, 12), local=local, **parts).fit(4))

    lean = run()
    assert_same(run(loop="lightning"), lean)
    assert_same(run(loop="graph", lanes=2), lean)
    for loop in ("lean", "graph"):
        torch.testing.assert_close(run(loop=loop, stack=2)["model"], lean["model"])


def two_groups(net, **second):
    return SGD([{"params": net.body.parameters()}, {"params": net.head.parameters(), **second}], lr=0.1)


def cycled(net):
    optimizer = SGD(net.parameters(), lr=0.1)
    return [optimizer], [OneCycleLR(optimizer, 0.1, total_steps=9)]


@BOTH
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda net: Adam(net.parameters()), "for Adam"),
        (lambda net: [SGD(net.body.parameters()), SGD(net.head.parameters())], "SGD and SGD"),
        (lambda net: SGD(net.parameters(), momentum=0.9, nesterov=True), "nesterov"),
        (lambda net: {"optimizer": SGD(net.parameters(), momentum=0.9, dampening=0.1)}, "dampening"),
        (lambda net: two_groups(net, momentum=0.5), "differ in momentum"),
        (cycled, "cycle_momentum=False"),
    ],
)
def test_other_optimisers_are_refused_at_start_up(kind, make, cause):
    with pytest.raises(SetupError, match=f"{kind.__name__} .*{cause}"):
        federation(Optimised(make), aggregator=kind(), local={"loop": "lightning"}).check(1)


@BOTH
def test_an_optimiser_that_needs_a_trainer_is_refused_in_the_first_visit(kind):
    model = Optimised(lambda net: Adam(net.parameters(), 1 / net.trainer.estimated_stepping_batches))
    with pytest.raises(SetupError, match="for Adam"):
        federation(model, aggregator=kind()).fit(1)


@BOTH
def test_a_kept_optimiser_is_refused_only_with_momentum(kind):
    federation(aggregator=kind(), local={"keep_optimizer": True}).check(1)
    with pytest.raises(SetupError, match="keep_optimizer"):
        federation(Net(momentum=0.5), aggregator=kind(), local={"keep_optimizer": True}).check(1)


def test_only_scaffold_needs_one_learning_rate():
    model = Optimised(lambda net: two_groups(net, lr=0.01))
    federation(model, aggregator=FedNova()).check(1)
    with pytest.raises(SetupError, match="different learning rates"):
        federation(model, aggregator=Scaffold()).check(1)


class Sparse(Net):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(3, 3, sparse=True)

    def training_step(self, batch, batch_idx):
        return self.table(batch[1]).sum()


def test_scaffold_refuses_sparse_gradients():
    with pytest.raises(SetupError, match="sparse=False"):
        federation(Sparse(), aggregator=Scaffold()).fit(1)
