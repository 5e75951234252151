import pytest
import torch

from flight import Federation, LocalTraining, SetupError
from flight.analysis import read_runs
from flight.data import load_images, partition
from flight.evaluation import KNNMonitor
from flight.models import Backbone, Optimizer, SimCLR, Supervised
from tests.made_up_runs import cells, write_run
from tests.tiny import Net, encoder_model, federation, pictures, points


@pytest.fixture
def train(tmp_path):
    digits = load_images("digits", size=8, limit=100, test_limit=50)

    def train(name, scheme="iid", seed=0, k=5, config=None):
        torch.manual_seed(seed)
        Federation(
            Supervised(Backbone("mlp", channels=1, size=8), classes=10),
            partition(digits, scheme, clients=5, seed=seed).train,
            local=LocalTraining(steps=1, batch_size=10, loop="lean"),
            callbacks=[KNNMonitor(digits.train, digits.test, k=k)],
            test_data=digits.test,
            seed=seed,
            output=tmp_path / name,
            progress=False,
            config=config,
        ).fit(rounds=1)

    return train


def test_seeds_are_pooled_with_a_note_and_a_true_repeat_counts_once(train, tmp_path):
    for name, seed in (("a", 0), ("b", 1), ("c", 1)):
        train(name, seed=seed)
    table = read_runs(tmp_path).table()
    assert table.frame()["n"].tolist() == [2]
    assert any("pooled by their settings alone" in note for note in table.notes)


def test_a_run_on_other_data_is_not_dropped_as_a_repeat(train, tmp_path):
    for scheme in ("iid", "classes"):
        train(scheme, scheme)
    with pytest.raises(SetupError, match=r"same settings and seed.*config\.yaml"):
        read_runs(tmp_path)
    for scheme in ("iid", "classes"):
        with (tmp_path / scheme / "config.yaml").open("a") as file:
            file.write(f"partition: {scheme}\n")
    assert list(cells(read_runs(tmp_path).table())) == ["partition=classes", "partition=iid"]


@pytest.mark.parametrize(("key", "prefix"), [("method", ""), ("experiment", "experiment=")])
def test_a_name_given_in_config_keeps_runs_apart(train, tmp_path, key, prefix):
    train("a", config={key: "a"})
    train("b", "classes", seed=1, config={key: "b"})
    runs = read_runs(tmp_path)
    for shown in (runs, runs.relabel(show=[key])):
        assert list(cells(shown.table())) == [f"{prefix}a", f"{prefix}b"]


def test_scores_of_unlike_knn_monitors_are_not_pooled(train, tmp_path):
    train("a")
    train("b", seed=1, k=1)
    with pytest.raises(SetupError, match="knn/k 5 against 1"):
        read_runs(tmp_path)


class Scheduled(Net):
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=self.lr)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


class Secretive(Net):
    def __init__(self, lr):
        super().__init__()
        self._rate = lr

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self._rate)


def simclr(lr):
    return encoder_model(SimCLR, optimizer=Optimizer(lr=lr))


@pytest.mark.parametrize(
    ("build", "shown", "noted"),
    [
        (Net, "model.lr", ["model.optimizer.lr"]),
        (Scheduled, "model.lr", ["model.optimizer"]),
        (simclr, "model.make_optimizer.lr", ["model.optimizer.lr"]),
        (Secretive, "model.optimizer.lr", []),
    ],
)
def test_a_label_gives_a_learning_rate_once(build, shown, noted, tmp_path):
    for lr in (0.03, 0.1):
        make = pictures if build is simclr else points
        federation(build(lr), sizes=(8,), make=make, output=tmp_path / str(lr)).fit(rounds=1)
    runs = read_runs(tmp_path)
    table = runs.table("train/loss")
    assert list(cells(table)) == [f"{shown}=0.03", f"{shown}=0.1"]
    assert table.notes == [f"These settings change with those in the labels: {key}." for key in noted]
    for key in noted:
        assert all(f"{key}=" in label for label in cells(runs.relabel(show=[key]).table("train/loss")))


@pytest.mark.parametrize(
    ("second", "labels"),
    [
        ("b", ["init=a", "init=b"]),
        ("a", ["backbone.weights_hash=aaaaaaaaaaaa", "backbone.weights_hash=bbbbbbbbbbbb"]),
    ],
)
def test_the_hash_of_initial_weights_is_shown_only_if_their_names_are_equal(second, labels, tmp_path):
    for init, digit in (("a", "a"), (second, "b")):
        write_run(tmp_path / digit, [1, 2], {"init": f"/runs/{init}", "backbone.weights_hash": 16 * digit})
    assert list(cells(read_runs(tmp_path).table())) == labels
