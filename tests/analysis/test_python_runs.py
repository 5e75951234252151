import pytest
import torch

from flight import Federation, LocalTraining, SetupError
from flight.analysis import read_runs
from flight.data import load_images, partition
from flight.evaluation import KNNMonitor
from flight.models import Backbone, Supervised
from tests.made_up_runs import cells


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
