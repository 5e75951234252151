"""Clients and scored sets as DataLoaders and data modules, collate functions, and loader workers."""

import warnings

import lightning
import psutil
import pytest
import torch
from torch.nn import functional as F
from torch.utils import data as tud
from torch.utils.data import DataLoader

from flight import Callback, Federation, LocalTraining, SetupError, current_visit
from tests.tiny import Net, Spy, assert_same, federation, outcome, points

NUMBERED = tud.TensorDataset(torch.arange(20.0)[:, None].repeat(1, 4) / 32, torch.arange(20) % 3)


def run(clients, model=None, rounds=2, local=None, **options):
    options = {"progress": False, "accelerator": "cpu", "local": LocalTraining(**(local or {})), **options}
    return Federation(model or Net(dropout=0.3), clients, **options).fit(rounds)


def rows_seen(loader, **options):
    run([loader, loader], rules=[spy := Spy()], **options)
    return {key: [(32 * x[:, 0]).long().tolist() for x, _ in batches] for key, batches in spy.batches.items()}


def test_a_loaders_batch_size_drop_last_and_order_are_used():
    assert rows_seen(DataLoader(NUMBERED, 7))[2, 1] == [[*range(7)], [*range(7, 14)], [*range(14, 20)]]
    assert rows_seen(DataLoader(NUMBERED, 7, drop_last=True))[2, 1] == [[*range(7)], [*range(7, 14)]]
    assert rows_seen(DataLoader(NUMBERED, batch_sampler=[[3, 1], [7, 8, 9]]))[1, 0] == [[3, 1], [7, 8, 9]]


@pytest.mark.parametrize(
    "sampler",
    [
        tud.RandomSampler(NUMBERED),
        tud.RandomSampler(NUMBERED, generator=torch.Generator().manual_seed(1)),
        tud.WeightedRandomSampler(torch.ones(20), 20),
        tud.SubsetRandomSampler(range(10)),
    ],
    ids=lambda sampler: type(sampler).__name__,
)
def test_a_sampler_is_seeded_from_the_visit_and_remembers_nothing(sampler):
    loader = DataLoader(NUMBERED, 20, sampler=sampler)
    seen = rows_seen(loader, local={"epochs": 2})
    assert len({tuple(batch) for batches in seen.values() for batch in batches}) == 8
    assert rows_seen(loader, local={"epochs": 2}) == seen != rows_seen(loader, local={"epochs": 2}, seed=1)


def test_a_sampler_is_told_the_epoch_of_the_whole_run():
    sampler = tud.DistributedSampler(NUMBERED, num_replicas=1, rank=0)
    seen = rows_seen(DataLoader(NUMBERED, 20, sampler=sampler), local={"epochs": 2})
    sampler.set_epoch(3)
    assert seen[2, 0][1] == list(sampler)


def test_clients_weigh_as_much_as_their_samplers_draw_from():
    loaders = [
        DataLoader(NUMBERED, 4, sampler=tud.SubsetRandomSampler(rows), drop_last=True)
        for rows in (range(6), range(6, 20))
    ]
    assert Federation(Net(), loaders).check(1).plan.sizes == [6, 14]


def padded(items):
    sequences, labels = zip(*items, strict=True)
    return torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True).sum(dim=1), torch.tensor(labels)


RAGGED = [(torch.full((length, 4), length / 50), length % 3) for length in range(2, 14)]


@pytest.mark.parametrize("engine", [{"loop": "lightning"}, {"loop": "lean"}, {"stack": 2}], ids=str)
def test_ragged_data_train_and_score_as_their_collated_form_does(engine):
    dense, local = tud.TensorDataset(*padded(RAGGED)), {"batch_size": 4, **engine}
    expected = run([dense, dense], local=local, test_data=dense)
    ragged = run([RAGGED, RAGGED], local={**local, "collate_fn": padded}, test_data=RAGGED)
    torch.testing.assert_close(outcome(ragged)["model"], outcome(expected)["model"])
    assert ragged.metrics["test/loss"][2] == pytest.approx(expected.metrics["test/loss"][2])
    with pytest.raises(SetupError, match="collate_fn"):
        run([RAGGED], local=local)


@pytest.mark.parametrize("labelled", [False, True])
def test_a_collate_function_that_draws_views_leaves_the_knn_data_alone(labelled):
    def crops(items):
        inputs, labels = tud.default_collate(items)
        views = [inputs + torch.randn_like(inputs) for _ in range(3)]
        return (views, labels) if labelled else views

    def score(**local):
        knn = (points(300, 1), points(30, 2))
        return run([points(8)], rounds=0, local=local, knn_data=knn).metrics["knn/top1"][0]

    assert score(collate_fn=crops) == score()


class Noisy(tud.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, row):
        visit = current_visit()
        return torch.randn(4) + (visit.round if visit else 0), row % 3


class Replayable(Net):
    fastest_loop = "graph"


@pytest.mark.parametrize("engine", [{"loop": "lightning"}, {"loop": "graph", "lanes": 2}], ids=str)
def test_bits_do_not_depend_on_loader_workers_nor_on_a_restart(engine, tmp_path):
    def noisy(workers, rounds=2, **options):
        local = {"batch_size": 4, "steps": 4, "loader_workers": workers, **engine}
        return outcome(run([Noisy(), Noisy()], Replayable(dropout=0.3), rounds, local, **options))

    noisy(1, rounds=1, output=tmp_path)
    assert_same(noisy(2, output=tmp_path), noisy(0))


class Census(Callback):
    def __init__(self):
        self.counts = []

    def on_round_end(self, round):
        process = psutil.Process()
        self.counts.append((frozenset(child.pid for child in process.children()), process.num_fds()))


def test_processes_and_open_files_stay_level_over_a_thousand_visits():
    before, census = {child.pid for child in psutil.Process().children()}, Census()
    federation(sizes=[4] * 100, local={"loader_workers": 2}, callbacks=[census]).fit(10)
    (children,) = {children for children, _ in census.counts}
    assert len(children - before) == 2
    assert census.counts[-1][1] <= census.counts[0][1] + 2
    assert {child.pid for child in psutil.Process().children()} <= before


class Site(lightning.LightningDataModule):
    def __init__(self, seed):
        super().__init__()
        self.seed, self.stages = seed, []

    def setup(self, stage):
        self.stages.append(stage)
        if stage == "fit":
            self.train, self.val = tud.random_split(points(24, self.seed), [16, 8])

    def train_dataloader(self):
        return DataLoader(self.train, 4, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val, 3)

    def test_dataloader(self):
        return DataLoader(points(9, 50 + self.seed), 4)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] * (3 if self.trainer.training else 2), batch[1]


class Scored(Net):
    def training_step(self, batch, batch_idx):
        self.log("spread", batch[0].abs().mean())
        self.log("site", float(self.trainer.datamodule.seed))
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.log("loss", F.cross_entropy(self(batch[0]), batch[1]))
        self.log("batches", 1.0, reduce_fx="sum")

    test_step = validation_step


@pytest.mark.parametrize("loop", ["lightning", "lean"])
def test_a_data_module_brings_its_loaders_and_hooks_and_splits_alike_each_time(loop):
    sites = [Site(0), Site(1)]
    result = run(sites, Scored(), local={"loop": loop})
    row, site = result.metrics.iloc[2], sites[1]
    assert site.stages == ["fit", "test"]
    assert (row["client/1/val/batches"], row["client/1/test/batches"], row["client/1/train/site"]) == (
        3,
        3,
        1,
    )
    assert row["client/1/train/spread"] == pytest.approx(3 * site.train[:][0].abs().mean().item())
    x, y = site.val[:]
    assert row["client/1/val/loss"] == pytest.approx(F.cross_entropy(result.model(2 * x), y).item())
    assert_same(outcome(run([Site(0), Site(1)], Scored(), local={"loop": loop})), outcome(result))


class Embeds(Net):
    def forward(self, x):
        return self.body(x)

    def training_step(self, batch, batch_idx):
        return self(batch[0]).square().mean()


def test_loaders_that_go_unused_are_named():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        Federation(Embeds(), [Site(0)], test_data=points(5))
    assert [str(each.message) for each in caught] == [
        "The data modules' val_dataloader goes unused, since Embeds has no validation_step.",
        "The data modules' test_dataloader goes unused, since other data were given for that.",
    ]


class Validated(Net):
    def validation_step(self, batch):
        self.log("loss", F.cross_entropy(self(batch[0]), batch[1]))


@pytest.mark.parametrize("kind", [Net, Validated])
def test_a_data_modules_loaders_are_scored_without_a_step_for_each(kind):
    result = run([site := Site(0)], kind(), rounds=1)
    for part, (x, y) in {"val": site.val[:], "test": points(9, 50).tensors}.items():
        expected = F.cross_entropy(result.model(2 * x), y).item()
        assert result.metrics[f"{part}/loss"][1] == pytest.approx(expected)


@pytest.mark.parametrize("kind", [Net, Validated])
@pytest.mark.parametrize("order", ["ab", "ba"])
def test_a_data_modules_hooks_touch_no_other_set(kind, order):
    sets = {"a": Site(0), "b": points(9, 7)}
    result = run([points(8)], kind(), rounds=0, test_data={name: sets[name] for name in order})
    (x, y), (plain, labels) = points(9, 50).tensors, sets["b"].tensors
    expected = F.cross_entropy(result.model(torch.cat([2 * x, plain])), torch.cat([y, labels]))
    assert result.metrics["test/loss"][0] == pytest.approx(expected.item())


def test_in_a_stack_a_data_modules_hooks_touch_no_other_client():
    def trained(**local):
        clients = [Site(0), DataLoader(points(16, 3), 4)]
        return outcome(run(clients, Net(), local=local, test_data=points(5, 9)))["model"]

    torch.testing.assert_close(trained(stack=2), trained())


def test_a_module_finds_its_data_set_through_the_trainer():
    class Asking(Net):
        def on_train_epoch_start(self):
            loader = self.trainer.train_dataloader
            self.log_dict({"examples": float(len(loader.dataset)), "size": float(loader.batch_size)})

    row = run([DataLoader(NUMBERED, 7)], Asking(), rounds=1).metrics.iloc[1]
    assert (row["train/examples"], row["train/size"]) == (20, 7)


@pytest.mark.parametrize(("data", "warns"), [(Noisy(), True), (points(12), False)])
@pytest.mark.parametrize("workers", [(None, 0), (0, None)])
def test_a_run_is_warned_if_setting_loader_workers_changes_its_draws(data, warns, workers, tmp_path, recwarn):
    for rounds, count in enumerate(workers, start=1):
        local = {"batch_size": 4, "loop": "lean", "loader_workers": count}
        run([data], rounds=rounds, local=local, output=tmp_path)
    assert any("not to the same bits" in str(each.message) for each in recwarn) == warns


def test_another_loader_is_another_run(tmp_path):
    run([DataLoader(NUMBERED, 4)], output=tmp_path, rounds=1)
    for loader in (DataLoader(NUMBERED, 5), DataLoader(NUMBERED, 4, shuffle=True)):
        with pytest.raises(SetupError, match="clients' data"):
            run([loader], output=tmp_path)


class Stream(tud.IterableDataset):
    def __iter__(self):
        return iter(NUMBERED)


class OwnIteration(DataLoader):
    def __iter__(self):
        return super().__iter__()


class Uneven:
    def __iter__(self):
        return iter(torch.arange(20).chunk(int(torch.randint(2, 11, ()))))


def test_a_sampler_whose_length_varies_is_refused_at_once():
    with pytest.raises(SetupError, match="equally many in each epoch"):
        Federation(Net(), [DataLoader(NUMBERED, batch_sampler=Uneven())])


@pytest.mark.parametrize(
    ("loader", "message"),
    [
        (DataLoader(Stream(), 4), "map-style"),
        (DataLoader(NUMBERED, None), "batch_size=None"),
        (DataLoader(NUMBERED, 50, drop_last=True), "gives no batch"),
        (OwnIteration(NUMBERED, 4), "__iter__ of its own"),
    ],
)
def test_a_loader_that_cannot_be_followed_is_refused(loader, message):
    with pytest.raises(SetupError, match=message):
        Federation(Net(), [loader]).check(1)
