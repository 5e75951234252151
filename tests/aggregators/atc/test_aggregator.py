import math
from dataclasses import replace

import pytest
import torch
from lightning import LightningModule
from safetensors.torch import load_file
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from flight import Callback, ClientRule, Federation, FlightError, LocalTraining, Sampler, SetupError
from flight.aggregators import FedAvg
from flight.aggregators.atc import ATC
from flight.aggregators.atc.aggregator import PROBE, WEIGHTS
from flight.aggregators.atc.rule import TARGETS
from flight.core.visit import OPTIMIZER
from flight.data import Augment
from flight.evaluation import EarlyStopping
from flight.models import BYOL, Backbone, Optimizer, Supervised
from flight.models.multitask import MultiTask
from flight.samplers import ClusteredBySize, Uniform
from tests.references import cases

LOCAL = LocalTraining(steps=2, batch_size=8, loop="lean")
KEPT = replace(LOCAL, keep_optimizer=True, schedule="linear", warmup=0.1)
CLASSES = (2, 3, 4, 2, 3)
DIGITS = torch.tensor(load_digits().images, dtype=torch.float32)[:, None] / 16
VIEWS = Augment(crop_min=0.7, flip=0, jitter=0)


def backbone():
    return Backbone("cnn", channels=1, size=8, widths=[8, 16])


def model(client, kind=MultiTask, **options):
    optimizer = Optimizer("adamw", lr=0.01, weight_decay=0.01)
    return kind(backbone(), CLASSES[client], augment=VIEWS, optimizer=optimizer, hidden=8, out=4, **options)


def data(clients=4):
    sizes = [16 + 8 * client for client in range(clients)]
    return [
        TensorDataset(DIGITS[100 * client :][:size], torch.arange(size) % CLASSES[client])
        for client, size in enumerate(sizes)
    ]


def fit(aggregator, rounds, make=model, clients=4, datasets=None, local=LOCAL, **options):
    federation = Federation(
        make, datasets or data(clients), aggregator=aggregator, local=local, progress=False, **options
    )
    return federation.fit(rounds=rounds)


def weights(result, client):
    return result.client_model(client).state_dict()


def changed(before, after):
    return {name for name in before if not torch.equal(before[name], after[name])}


def column(result, name):
    return result.metrics[name].tolist()[1:]


class Spy(ClientRule):
    """Records each visit, by (round, client). Its copies share the record."""

    def __init__(self):
        self.visits = {}

    def __deepcopy__(self, memo):
        return self

    def on_receive(self, model, visit):
        start = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        self.visits[visit.round, visit.client] = {
            "start": start,
            "kept": OPTIMIZER in visit.state,
            "rates": [],
        }

    def adjust_gradients(self, model, visit):
        self.visits[visit.round, visit.client]["rates"].append(visit.stepping.param_groups[0]["lr"])

    def on_send(self, model, visit):
        self.visits[visit.round, visit.client].update(
            end={name: tensor.clone() for name, tensor in model.state_dict().items()},
            sent=set(visit.weights),
            objective=model.objective,
            targets=visit.messages.get(TARGETS),
            batch_size=visit.local.batch_size,
        )


class Scripted(Sampler):
    def __init__(self, *cohorts):
        self.cohorts = cohorts

    def sample(self, round):
        cohort = self.cohorts[round.number - 1]
        return dict.fromkeys(cohort, 1 / len(cohort))


class Toy(LightningModule):
    uses_labels = False
    private_modules = ("head",)

    def __init__(self, head):
        super().__init__()
        self.encoder = nn.Linear(3, 2)
        self.head = nn.ParameterDict({"weight": torch.tensor(head)})

    def training_step(self, batch, batch_idx):
        return self.encoder(batch[0]).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Replay(Callback):
    """Gives the server a reference case's weights, updates and sizes."""

    def __init__(self, case):
        self.case = case

    @staticmethod
    def flat(tensors):
        return torch.cat([torch.tensor(tensors[f"encoder.{name}"]).flatten() for name in ("weight", "bias")])

    def on_fit_start(self, run):
        for client, tensors in enumerate(self.case["previous_weights"]):
            run.store.put(client, WEIGHTS, replace(run.weights, flat=self.flat(tensors)))

    def transform_updates(self, updates, round):
        for update, tensors, size in zip(
            updates, self.case["updates"], self.case["sample_sizes"], strict=True
        ):
            yield replace(update, delta=self.flat(tensors), examples=size)


@cases("atc", "assign_aggregation", "topk_aggregation")
def test_a_round_gives_the_authors_weights(case):
    settings, expected, assign = dict(case["settings"]), case["expected"], "groups" in case["expected"]
    stage = {"groups": settings.pop("num_groups")} if assign else {"top_k": settings.pop("k_per_client")}
    result = fit(
        ATC(assign_rounds=int(assign), contrast_weight=0, **stage, **settings),
        1,
        lambda client: Toy(case["previous_weights"][client]["head.weight"]),
        datasets=[TensorDataset(torch.ones(2, 3))] * len(case["updates"]),
        callbacks=[Replay(case)],
    )
    logged = "groups" if assign else "rankings"
    assert column(result, f"atc/{logged}") == [expected[logged]]
    close = {"atol": 1e-5, "rtol": 0}
    torch.testing.assert_close(column(result, "atc/mixing")[0], expected["mixing_matrix"], **close)
    for client, tensors in enumerate(expected["new_weights"]):
        wanted = {name: torch.tensor(value) for name, value in tensors.items()}
        torch.testing.assert_close(dict(weights(result, client)), wanted, **close)


class AllShared(MultiTask):
    shared_modules = ("",)


@pytest.mark.parametrize("objective", ["simclr", None])
def test_with_everybody_in_every_circle_it_is_fedavg(objective):
    torch.manual_seed(0)
    module = AllShared(backbone(), 4, augment=VIEWS, optimizer=Optimizer(lr=0.01), hidden=8, out=4)
    atc = ATC(assign_rounds=3 if objective else 0, objectives=["simclr"], weight_by="size", contrast_weight=0)
    personal = fit(atc, 3, module)
    module.objective = objective
    common = fit(FedAvg(), 3, module).model.state_dict()
    assert "backbone.net.0.weight" in changed(module.state_dict(), common)
    for client in range(4):
        torch.testing.assert_close(weights(personal, client), common, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("weight_by", "row"), [("examples", [1 / 2] * 2), ("size", [0.4, 0.6]), ("sampler", [1 / 2] * 2)]
)
def test_updates_count_by_examples_processed_unless_told_otherwise(weight_by, row):
    result = fit(ATC(assign_rounds=1, weight_by=weight_by), 1, clients=2, sampler=Scripted([0, 1]))
    assert column(result, "atc/mixing")[0][0] == pytest.approx(row)


@pytest.mark.parametrize("objective", ["simclr", "rotation"])
def test_assign_finds_two_image_domains(objective):
    generator = torch.Generator().manual_seed(0)
    stripes = torch.rand(3, 128, 1, 8, 1, generator=generator).sort(dim=3).values.expand(-1, -1, -1, -1, 8)
    digits = DIGITS[:384].view(3, 128, 1, 8, 8)
    images = [digits[0], stripes[0], stripes[1], digits[1], stripes[2], digits[2]]
    result = fit(
        ATC(assign_rounds=2, groups=2, objectives=[objective]),
        2,
        lambda client: model(0),
        datasets=[TensorDataset(part.clone(), torch.zeros(128, dtype=torch.long)) for part in images],
        local=replace(LOCAL, steps=4, batch_size=64),
    )
    assert column(result, "atc/groups") == [[[0, 3, 5], [1, 2, 4]]] * 2


def test_the_first_objective_comes_first_and_the_others_are_drawn():
    spy = Spy()
    atc = ATC(assign_rounds=9, objectives=["rotation", "simclr"], assign_steps=1)
    named = column(fit(atc, 9, clients=2, rules=[spy]), "atc/objective")
    assert named[0] == "rotation"
    assert set(named[1:]) == {"rotation", "simclr"}
    assert named != ["rotation", "simclr"] * 4 + ["rotation"]
    assert all(visit["objective"] == named[number - 1] for (number, _), visit in spy.visits.items())


def test_assign_reads_no_labels():
    relabelled = [TensorDataset(part.tensors[0], torch.full((len(part),), -1)) for part in data(2)]
    runs = [fit(ATC(assign_rounds=3, objective_order="cycle"), 3, datasets=d) for d in (data(2), relabelled)]
    assert not changed(*(weights(run, 1) for run in runs))


def both_stages(**changes):
    settings = {
        "assign_rounds": 2,
        "groups": 2,
        "top_k": 2,
        "objective_order": "cycle",
        "probe_batch_size": 4,
    }
    return ATC(**settings | changes)


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    spy, folder = Spy(), tmp_path_factory.mktemp("atc") / "run"
    atc = both_stages(assign_steps=3, assign_batch_size=4)
    return fit(atc, 4, local=KEPT, rules=[spy], output=folder, client_test_data=data()), spy.visits, folder


def test_each_round_is_one_visit_and_one_aggregation(watched):
    result, visits, folder = watched
    assert column(result, "atc/stage") == ["assign", "assign", "contrast", "contrast"]
    assert column(result, "atc/objective") == ["simclr", "simsiam", "task", "task"]
    budgets = [(len(visits[number, 1]["rates"]), visits[number, 1]["batch_size"]) for number in range(1, 5)]
    assert budgets == [(3, 4), (3, 4), (2, 8), (2, 8)]
    pictures = sorted((folder / "pictures" / "atc" / "mixing").iterdir())
    assert [picture.read_bytes()[1:4] for picture in pictures] == [b"PNG"] * 4


def test_clients_are_scored_and_saved_with_their_own_heads(watched):
    result, _, folder = watched
    last, scores = result.metrics.iloc[-1], []
    for client, part in enumerate(data()):
        module = model(client).eval()
        module.load_state_dict(load_file(folder / "clients" / f"{client}.safetensors"))
        scores.append(100 * (module(part.tensors[0]).argmax(1) == part.tensors[1]).double().mean().item())
        assert last[f"client/{client}/test/top1"] == pytest.approx(scores[-1])
    assert last["test/top1"] == last["task/images/test/top1"] == pytest.approx(sum(scores) / 4)


def test_projectors_are_shared_in_assign_only_and_idle_under_other_objectives(watched):
    visits = watched[1]

    def parts(names):
        return {name.split(".")[name.startswith("projectors")] for name in names}

    assert parts(visits[1, 0]["sent"]) == {"backbone", "simclr", "simsiam", "rotation", "predictor"}
    assert parts(visits[3, 0]["sent"]) == {"backbone"}
    moved = [parts(changed(visits[number, 0]["start"], visits[number, 0]["end"])) for number in range(1, 5)]
    assert moved == [
        {"backbone", "simclr"},
        {"backbone", "simsiam", "predictor"},
        {"backbone", "head"},
        {"backbone", "head", "contrast_head"},
    ]


def test_contrast_starts_from_each_clients_assign_result(watched):
    alone = fit(both_stages(assign_steps=3, assign_batch_size=4), 2, local=KEPT)
    for client in range(4):
        assert not changed(weights(alone, client), watched[1][3, client]["start"])
    assert any(
        changed(*({"w": weights(alone, c)["backbone.net.0.weight"]} for c in (0, i))) for i in (1, 2, 3)
    )


def test_the_first_contrast_update_holds_nothing_of_assign(watched):
    result, visits, _ = watched
    name, matrix = "backbone.net.0.weight", column(result, "atc/mixing")[2]
    deltas = [visits[3, client]["end"][name] - visits[3, client]["start"][name] for client in range(4)]
    for client, row in enumerate(matrix):
        expected = visits[3, client]["start"][name] + sum(a * d for a, d in zip(row, deltas, strict=True))
        torch.testing.assert_close(visits[4, client]["start"][name], expected)
        assert torch.equal(visits[4, client]["start"]["head.weight"], visits[3, client]["end"]["head.weight"])


def test_optimiser_and_schedule_carry_over_within_a_stage_only(watched):
    visits = [watched[1][number, 0] for number in range(1, 5)]
    assert [visit["kept"] for visit in visits] == [False, True, False, True]
    rates = [rate for visit in visits for rate in visit["rates"]]
    stages = [0 if not step else 0.01 * (1 - step / steps) / 0.9 for steps in (6, 4) for step in range(steps)]
    assert rates == pytest.approx(stages)


def test_targets_are_the_reports_of_the_previous_rankings_partners(watched):
    result, visits, _ = watched
    assert all(visits[3, client]["targets"] is None for client in range(4))
    (probe,), reports = visits[4, 0]["targets"]["probe"], []
    for client in range(4):
        module = model(client).eval()
        module.load_state_dict(visits[4, client]["start"])
        reports.append(module.represent(probe).detach())
    for client, ranking in enumerate(column(result, "atc/rankings")[2]):
        targets = visits[4, client]["targets"]
        torch.testing.assert_close(targets["positive"], reports[ranking[1]])
        torch.testing.assert_close(targets["negatives"], [reports[other] for other in ranking[2:]])
    assert 0 < column(result, "train/contrastive_loss")[3] < math.log(1 + 2 * math.e**2)


def test_each_probe_image_is_half_of_one_clients(watched):
    (probe,) = watched[1][4, 0]["targets"]["probe"]
    firsts = torch.stack([part.tensors[0][:16] for part in data()])
    candidates = firsts / 2 + (firsts.sum(dim=0) - firsts) / 6
    errors, primary = (candidates - probe).abs().amax(dim=(2, 3, 4)).min(dim=0)
    assert errors.max() < 1e-6
    assert len(primary.unique()) > 1


def test_the_probe_set_is_blended_from_what_the_transfer_hooks_give():
    class Shifted(MultiTask):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] + 5, batch[1]

    probes = []
    for kind in (MultiTask, Shifted):
        fit(both_stages(assign_rounds=0), 2, lambda client, k=kind: model(client, k), rules=[spy := Spy()])
        probes += spy.visits[2, 0]["targets"]["probe"]
    torch.testing.assert_close(probes[1], probes[0] + 5)


@pytest.mark.parametrize(
    ("sampler", "weight_by", "steps", "twice"),
    [
        (ClusteredBySize, "size", 1, True),
        (ClusteredBySize, "examples", None, True),
        (ClusteredBySize, "examples", 1, False),
        (ClusteredBySize, "sampler", None, False),
        (Uniform, "size", 1, False),
    ],
)
def test_counting_sizes_twice_is_pointed_out_once(caplog, sampler, weight_by, steps, twice):
    atc = ATC(assign_rounds=0, weight_by=weight_by)
    fit(atc, 2, sampler=sampler(), clients_per_round=3, local=replace(LOCAL, steps=steps))
    assert caplog.text.count("counts size twice") == twice


def test_scores_of_heads_that_never_trained_are_pointed_out(caplog):
    fit(ATC(assign_rounds=1), 2, clients=2)
    assert "untrained heads" not in caplog.text
    fit(ATC(assign_rounds=1), 1, clients=2)
    assert "raise rounds" in caplog.text
    stopping = EarlyStopping(patience=1, min_delta=100)
    fit(ATC(assign_rounds=3), 5, clients=2, validation_data=data(2), callbacks=[stopping])
    assert "raise early_stopping.patience" in caplog.text


def test_the_contrastive_term_adds_its_gradient_to_backbone_and_contrast_head_alone():
    def make(client):
        optimizer = Optimizer(lr=0.1, momentum=0, weight_decay=0)
        return MultiTask(backbone(), CLASSES[client], augment=VIEWS, optimizer=optimizer, dropout=0)

    visits, probe = [], DIGITS[900:906]
    for weight in (0, 3):
        atc = ATC(assign_rounds=0, top_k=3, contrast_weight=weight, temperature=0.5, probe=probe)
        fit(atc, 2, make, local=replace(LOCAL, steps=1), rules=[spy := Spy()])
        visits.append(spy.visits[2, 1])
    plain, contrasted = visits
    module = make(1)
    module.load_state_dict(contrasted["start"])
    live, targets = module.represent(probe), contrasted["targets"]
    u, v = (F.cosine_similarity(live, h).div(0.5).exp() for h in (targets["positive"], *targets["negatives"]))
    (-3 * (u / (u + v)).log().mean()).backward()
    reached = {name: p.grad for name, p in module.named_parameters() if p.grad is not None}
    assert {name.split(".")[0] for name in reached} == {"backbone", "contrast_head"}
    assert changed(plain["end"], contrasted["end"]) == reached.keys()  # so no running statistic either
    for name, gradient in reached.items():
        torch.testing.assert_close(contrasted["end"][name], plain["end"][name] - 0.1 * gradient)


def test_without_the_loss_nothing_is_synthesised_or_reported():
    class Look(Callback):
        def on_round_end(self, round):
            seen.append(round.run.store.get(0, PROBE))

    seen = []
    result = fit(both_stages(contrast_weight=0), 4, callbacks=[Look()])
    assert set(seen) == {None}
    assert "train/contrastive_loss" not in result.metrics


def test_circles_of_everybody_are_said_to_disable_the_loss(caplog):
    fit(ATC(assign_rounds=0), 1, clients=2)
    assert "without its contrastive loss" in caplog.text
    assert "running statistics" not in caplog.text


@pytest.mark.parametrize("kept", [False, True])
def test_running_statistics_stay_private_or_their_mixing_is_pointed_out(caplog, kept):
    spy = Spy()
    fit(both_stages(), 1, clients=2, local=replace(LOCAL, keep_statistics=kept), rules=[spy])
    assert ("local.keep_statistics=true" in caplog.text) != kept
    assert any("running_var" in name for name in spy.visits[1, 0]["sent"]) != kept


def test_partial_participation_goes_by_id_and_leaves_absent_clients_alone():
    spy, cohorts = Spy(), ([1, 3], [0, 1, 3], [0, 1, 3, 4], [1, 2, 3, 4], [2])
    result = fit(both_stages(groups=3), 5, clients=5, sampler=Scripted(*cohorts), rules=[spy])
    assert column(result, "atc/clients") == list(cohorts)
    assert column(result, "atc/groups")[0] == [[1], [3]]
    assert column(result, "atc/mixing")[4] == [[1.0]]
    start = {name: value for name, value in spy.visits[1, 1]["start"].items() if not name.startswith("head")}
    assert not changed(start, spy.visits[4, 2]["start"])
    assert spy.visits[4, 2]["targets"] is None  # it has no ranking yet
    for ranking in column(result, "atc/rankings")[2][1:]:
        targets = spy.visits[4, ranking[0]]["targets"]
        assert targets is None if ranking[1] == 0 else len(targets["negatives"]) == 1
    after_three = fit(both_stages(groups=3), 3, clients=5, sampler=Scripted(*cohorts))
    assert not changed(weights(after_three, 0), weights(result, 0))


def test_the_trainer_and_the_lean_loop_agree():
    local = replace(KEPT, clip_norm=1.0, accumulate=2)
    lean, real = (
        fit(both_stages(), 4, clients=3, local=replace(local, loop=k)) for k in ("lean", "lightning")
    )
    assert column(real, "train/contrastive_loss")[3] > 0
    assert not any(changed(weights(lean, client), weights(real, client)) for client in range(3))


class Crash(Callback):
    """Fails a round after its aggregation, when the store already holds what no checkpoint has."""

    def __init__(self, number):
        self.number = number

    def on_round_end(self, round):
        if round.number == self.number:
            raise ZeroDivisionError


def resumable(folder, crash=None):
    atc = both_stages(objective_order="random")
    return fit(atc, 6, clients=5, clients_per_round=4, local=KEPT, output=folder, callbacks=[Crash(crash)])


@pytest.fixture
def no_pictures(monkeypatch):
    monkeypatch.setattr("flight.aggregators.atc.aggregator.mixing_picture", lambda *_: None)
    monkeypatch.setattr("flight.Round.log_picture", lambda *_: None)


@pytest.mark.usefixtures("no_pictures")
def test_a_run_that_crashes_in_either_stage_ends_like_one_that_never_does(tmp_path):
    whole = resumable(None)
    for number in (2, 3, 5):  # in Assign, at the hand-over and in Contrast
        with pytest.raises((ZeroDivisionError, FlightError)):
            resumable(tmp_path / "run", number)
    resumed = resumable(tmp_path / "run")
    assert whole.metrics["train/contrastive_loss"].max() > 0
    assert not any(changed(weights(whole, client), weights(resumed, client)) for client in range(5))
    names = [name for name in whole.metrics if name.startswith(("atc/", "train/"))]
    assert whole.metrics[names].equals(resumed.metrics[names])


@pytest.mark.usefixtures("no_pictures")
@pytest.mark.slow
def test_contrast_can_follow_a_finished_assign_run(tmp_path):
    fit(both_stages(), 2, output=tmp_path / "run")
    later, whole = fit(both_stages(), 4, output=tmp_path / "run"), fit(both_stages(), 4)
    assert not changed(weights(whole, 2), weights(later, 2))


@pytest.mark.usefixtures("no_pictures")
@pytest.mark.parametrize("part", ["own", WEIGHTS])
def test_a_checkpoint_without_a_clients_private_or_global_part_is_an_error(tmp_path, part):
    fit(both_stages(assign_rounds=0), 2, output=tmp_path / "run")
    files = list(tmp_path.rglob(f"1.{part}.*"))
    assert files
    for file in files:
        file.unlink()
    with pytest.raises(FlightError, match=r"missing|damaged"):
        fit(both_stages(assign_rounds=0), 3, output=tmp_path / "run")


@pytest.mark.usefixtures("no_pictures")
@pytest.mark.filterwarnings("ignore:.*other initial weights")
@pytest.mark.slow
def test_a_late_client_starts_from_the_first_runs_weights_though_the_module_was_built_anew(tmp_path):
    def run(seed, rounds, output):
        torch.manual_seed(seed)
        return fit(both_stages(), rounds, model(2), sampler=Scripted([0, 1], [1, 2], [0, 3]), output=output)

    run(0, 1, tmp_path / "run")
    resumed, whole = run(1, 3, tmp_path / "run"), run(0, 3, None)
    assert not any(changed(weights(whole, client), weights(resumed, client)) for client in range(4))


def test_a_non_finite_update_names_its_client():
    datasets = data()
    datasets[2] = TensorDataset(datasets[2].tensors[0] * torch.nan, datasets[2].tensors[1])
    with pytest.raises(FlightError, match=r"(?i)client 2"):
        fit(both_stages(), 1, datasets=datasets)


class Counted(Toy):
    """Has a tied layer and a large counter, and moves its weights along its data."""

    def __init__(self):
        super().__init__([0.0])
        self.twin = self.encoder
        self.other = nn.Parameter(torch.zeros(1))
        self.register_buffer("steps", torch.tensor(0))

    def training_step(self, batch, batch_idx):
        self.steps += 10**6 * int(batch[0][0, 2])
        return self.twin.weight[0, 0] * batch[0][0, 0] + self.other.sum() * batch[0][0, 1]


def test_distances_ignore_counters_and_count_tied_tensors_once():
    # Were the tied weight counted twice, client 2 would be nearest to client 0; by the counter, client 3.
    directions = [[1, 1.0, 1], [0.2, 1, 0], [1, 0.1, 0], [-1, -1, 1]]
    datasets = [TensorDataset(torch.tensor([direction] * 2)) for direction in directions]
    result = fit(ATC(assign_rounds=0, contrast_weight=0), 1, Counted(), datasets=datasets)
    assert column(result, "atc/rankings")[0][0] == [0, 1, 2, 3]


@pytest.mark.filterwarnings("ignore:Collapse")
def test_a_self_supervised_model_needs_nothing_more():
    result = fit(
        ATC(groups=2, top_k=2, contrast_weight=0), 2, BYOL(backbone(), augment=VIEWS, hidden=8, out=4)
    )
    assert column(result, "atc/objective") == ["own", "task"]


class TwoColumns(MultiTask):
    def represent(self, states, ids):
        return states


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({}, {"make": Supervised(backbone(), 4)}, "assign_rounds=0"),
        ({"assign_rounds": 0, "top_k": 2}, {"make": Supervised(backbone(), 4)}, "contrast_weight=0"),
        ({"objectives": ["simclr", "rotaton"]}, {}, "Did you mean rotation"),
        ({"objectives": "simclr"}, {}, "give a list"),
        ({"top_k": [2, 2]}, {}, "2 entries for 4 clients"),
        ({"top_k": 0}, {}, "top_k=0"),
        ({"assign_batch_size": 1}, {}, "assign_batch_size=1"),
        ({"top_k": 2, "probe": DIGITS[:4]}, {"make": lambda client: model(client, TwoColumns)}, "one tensor"),
        ({"temperature": 0}, {}, "temperature=0"),
        ({"inside_weight": 0}, {}, "inside_weight=0"),
        ({"outside_weight": -0.1}, {}, "outside_weight=-0.1"),
        ({"probe": torch.ones(1, 3)}, {}, "two items or more"),
        ({"assign_rounds": 1}, {"local": replace(KEPT, schedule_rounds=1)}, "schedule"),
        ({}, {"make": lambda client: MultiTask(backbone(), 4, out=4 + client)}, "client 1's model"),
    ],
)
def test_what_cannot_work_is_refused_before_any_training(settings, options, message):
    spy = Spy()
    with pytest.raises(SetupError, match=message):
        fit(ATC(**settings), 2, rules=[spy], **options)
    assert not spy.visits
