"""Every aggregator with every sampler and every model family: a pair trains, or is refused at start-up."""

import json
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch
import yaml
from lightning import LightningModule
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from flight import Aggregator, Federation, LocalTraining, SetupError, aggregators, faults, samplers
from flight.cli import main
from flight.core.seeding import seeded
from flight.models import BYOL, Backbone, MoCo, SimCLR, SimSiam, Supervised
from flight.models.multitask import MultiTask
from flight.rules import FedEMA
from tests.scripted import Watch
from tests.tiny_text import made_up, save_bert, write_rows

pytestmark = pytest.mark.filterwarnings("ignore:Collapse in round")  # these encoders are four units wide

EXPORTED = [getattr(aggregators, name) for name in aggregators.__all__]
AGGREGATORS = [kind for kind in EXPORTED if isinstance(kind, type) and issubclass(kind, Aggregator)]
NEED_SGD = (aggregators.FedNova, aggregators.Scaffold)
CHOOSY = (*NEED_SGD, aggregators.FedU2)
SAMPLERS = [getattr(samplers, name) for name in samplers.__all__]
FAULTS = [getattr(faults, name) for name in faults.__all__]


class Own(LightningModule):
    """A module that knows nothing of flight."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(16, 3), nn.BatchNorm1d(3))

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def made(kind):
    return kind(buffer=2) if kind is aggregators.FedBuff else kind()


def backbone():
    return Backbone("cnn", channels=1, size=4, widths=[4])


def shake(images):
    return images + 0.1 * torch.randn_like(images)


HEADS = {"augment": shake, "hidden": 4, "out": 4}
FAMILIES = {
    "own": Own,
    "supervised": lambda: Supervised(backbone(), 3),
    "byol": lambda: BYOL(backbone(), **HEADS),
    "simsiam": lambda: SimSiam(backbone(), **HEADS),
    "simclr": lambda: SimCLR(backbone(), **HEADS),
    "moco": lambda: MoCo(backbone(), queue=4, **HEADS),
    "multitask": lambda: MultiTask(backbone(), 3, **HEADS),
}


def federation(family, clients, watch, *callbacks, loop="lean", **options):
    with seeded(0):
        model = FAMILIES[family]()
        data = [TensorDataset(torch.rand(4, 1, 4, 4), torch.randint(3, (4,))) for _ in range(clients)]
    local = LocalTraining(steps=1, batch_size=4, loop=loop)
    return Federation(model, data, callbacks=[*callbacks, watch], local=local, progress=False, **options)


def check(family, clients, refusal, *callbacks, **options):
    watch = Watch()
    if refusal:
        with pytest.raises(SetupError, match=refusal):
            federation(family, clients, watch, *callbacks, **options).fit(rounds=2)
        assert not watch.updates
        return None
    result = federation(family, clients, watch, *callbacks, **options).fit(rounds=2)
    trained = result.client_model(min(watch.updates[-1]))
    with seeded(0):
        untrained = FAMILIES[family]()
    assert all(value.isfinite().all() for value in trained.state_dict().values())
    assert all((value >= 0).all() for name, value in trained.named_buffers() if name.endswith("running_var"))
    assert not torch.equal(next(trained.parameters()), next(untrained.parameters()))
    assert result.metrics["train/loss"][1:].notna().all()
    return result


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("kind", AGGREGATORS)
def test_every_aggregator_with_every_sampler(kind, sampler):
    aggregator = kind(assign_rounds=0, contrast_weight=0) if kind is aggregators.ATC else made(kind)
    refusal = "one global model" if kind.per_client and sampler is samplers.ClusteredBySimilarity else None
    refusal = "idle" if kind.asynchronous and sampler is not samplers.Uniform else refusal
    check(
        "simclr" if kind in CHOOSY else "own",
        27,
        refusal,
        aggregator=aggregator,
        sampler=sampler(),
        clients_per_round=9,
    )


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kind", AGGREGATORS)
def test_every_aggregator_with_every_model_family(kind, family):
    aggregator = made(kind)
    refusal = "trains without labels" if kind is aggregators.ATC and family in ("own", "supervised") else None
    refusal = "plain SGD" if kind in NEED_SGD and family == "own" else refusal
    if kind is aggregators.FedU2 and family in ("own", "supervised", "multitask"):
        refusal = "reads a projector's output"
    check(family, getattr(aggregator, "fewest_clients", 2), refusal, aggregator=aggregator)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    """A classifier on a tiny BERT, and one client's data."""
    pytest.importorskip("transformers")
    from flight.text import Bert, LabelledSet, TextClassifier, read_rows

    folder = tmp_path_factory.mktemp("text")
    bert, rows = Bert(save_bert(folder)), made_up("classification", 4)
    with seeded(0):
        return TextClassifier(bert, 4), LabelledSet(read_rows(write_rows(folder / "rows.jsonl", rows)), bert)


@pytest.mark.parametrize("kind", [kind for kind in AGGREGATORS if kind not in CHOOSY])
def test_every_aggregator_with_a_text_model(kind, text):
    (model, data), aggregator = text, made(kind)
    local, clients = LocalTraining(steps=1, loop="lean"), getattr(aggregator, "fewest_clients", 2)
    result = Federation(model, [data] * clients, aggregator=aggregator, local=local, progress=False).fit(
        rounds=2
    )
    trained = result.client_model(0)
    assert all(parameter.isfinite().all() for parameter in trained.parameters())
    assert not torch.equal(next(trained.parameters()), next(model.parameters()))


@pytest.mark.parametrize("fault", FAULTS)
def test_byol_with_fedema_clustered_sampling_and_bulyan_under_each_fault(fault):
    result = check(
        "byol",
        7,
        "reads no labels" if fault is faults.LabelFlip else None,
        fault(1),
        rules=[FedEMA()],
        sampler=samplers.ClusteredBySimilarity(),
        aggregator=aggregators.Bulyan(f=1),
    )
    if result is not None:
        assert result.metrics["robust/selected_count"][1:].tolist() == [5, 5]


def test_that_combination_is_one_command(tmp_path):
    settings = (
        "model=byol update=fedema sampler=clustered_similarity aggregator=bulyan byzantine=gaussian clients=7 "
        "rounds=2 data.limit=70 local.steps=1 local.loop=lean knn.enabled=false wandb.mode=disabled"
    )
    assert main(["train", *settings.split(), f"output={tmp_path}"]) == 0
    row = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    assert (len(row["byzantine/clients"]), row["robust/selected_count"], row["robust/selected_faulty"]) == (
        1,
        5,
        0,
    )


def test_the_command_line_takes_faulty_ids_and_an_automatic_scale(capsys):
    assert main(["train", "--show", "byzantine=alie", "byzantine.scale=auto", "byzantine.clients=[1,2]"]) == 0
    shown = yaml.safe_load(capsys.readouterr().out)["byzantine"]
    assert (shown["scale"], shown["clients"]) == ("auto", [1, 2])


@pytest.mark.parametrize("group", ["aggregator", "sampler", "byzantine"])
def test_the_command_line_offers_every_class_with_its_own_defaults(group):
    files = [
        yaml.safe_load(path.read_text()) for path in (Path(__file__).parents[2] / "conf" / group).iterdir()
    ]
    offered = {resolve_name(file.pop("_target_")): file for file in files if file.pop("name") != "none"}
    for kind in {"aggregator": AGGREGATORS, "sampler": SAMPLERS, "byzantine": FAULTS}[group]:
        if kind is not aggregators.ATC:  # its probe is a tensor, which no file can give
            assert offered[kind] == kind().settings()


@pytest.mark.parametrize("kind", [aggregators.FedProx, aggregators.FedDyn])
def test_penalties_and_flipped_labels_give_the_same_bits_in_both_loops(kind):
    lean, real = (
        federation("supervised", 2, Watch(), faults.LabelFlip(), aggregator=kind(0.5), loop=loop).fit(
            rounds=2
        )
        for loop in ("lean", "lightning")
    )
    torch.testing.assert_close(lean.model.state_dict(), real.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "make",
    [
        aggregators.FedAvgM,
        aggregators.FedAdam,
        aggregators.FedDyn,
        lambda: aggregators.FedDyn(eval_model="all_mean"),
    ],
    ids=["fedavgm", "fedadam", "feddyn", "feddyn all_mean"],
)
def test_server_state_and_sampler_history_resume_bit_for_bit(make, tmp_path):
    def fit(rounds, output):
        options = {"aggregator": make(), "sampler": samplers.ClusteredBySimilarity(), "clients_per_round": 3}
        return federation("own", 8, Watch(), faults.Gaussian(scale=0.01), output=output, **options).fit(
            rounds=rounds
        )

    fit(3, tmp_path)
    resumed, straight = fit(6, tmp_path), fit(6, None)
    torch.testing.assert_close(resumed.model.state_dict(), straight.model.state_dict(), rtol=0, atol=0)
    assert (
        resumed.metrics["sampling/clients"][1:].tolist() == straight.metrics["sampling/clients"][1:].tolist()
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        "experiment=bulyan_mnist data.size=28",
        "experiment=clustered_mnist data.size=28 data.limit=null",
        "experiment=feddyn_cifar10 data.size=32 data.channels=3 clients_per_round=2",
        "experiment=clustered_cifar10 data.size=32 data.channels=3 partition.sizes=equal",
    ],
)
def test_a_published_setting_takes_a_step_at_full_model_size(settings, tmp_path):
    short = ["data=digits", "rounds=1", "local.steps=1", "wandb.mode=disabled", f"output={tmp_path}"]
    assert main(["train", *settings.split(), *short]) == 0
    before, after = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert after["updates/accepted"] == after["sampling/distinct"]
    assert after["test/loss"] != before["test/loss"]
