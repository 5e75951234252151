"""Scores site by site, of unseen clients, and for imbalanced classes."""

import json
from copy import deepcopy

import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from torch.utils.data import ConcatDataset, TensorDataset

from flight import SetupError
from flight.aggregators import Local
from flight.analysis import read_runs
from flight.evaluation import EarlyStopping
from flight.evaluation.predictions import Predictions
from flight.functional import knn_predict
from flight.metrics import direction
from flight.models import Backbone, Supervised
from flight.rules import Ditto, FedBN, FedPer, FedRep, FineTune
from tests.tiny import (
    Net,
    assert_same,
    copied,
    encoder_model,
    federation,
    images,
    pictures,
    points,
    summary_of,
)

pytestmark = pytest.mark.filterwarnings("ignore:These classes are absent")
SITES = {"oslo": points(30, 11), "bergen/west": points(270, 12), None: points(9, 13)}


def by_sklearn(logits, truth):
    present, chances = truth.unique().tolist(), logits.detach().double().softmax(dim=1)
    predicted = chances.argmax(dim=1)
    scores = {
        "top1": sk.accuracy_score(truth, predicted),
        "balanced_accuracy": sk.recall_score(truth, predicted, labels=present, average="macro"),
        "macro_f1": sk.f1_score(truth, predicted, labels=present, average="macro"),
    }
    if len(present) > 1:
        scores["auroc"] = np.mean([sk.roc_auc_score(truth == c, chances[:, c]) for c in present])
    return {name: 100 * value for name, value in scores.items()}


def expected(model, *sets):
    inputs, truth = (torch.cat(column) for column in zip(*(data.tensors for data in sets), strict=True))
    return by_sklearn(model(inputs), truth)


def assert_scores(row, prefix, scores):
    assert {name: row[f"{prefix}/{name}"] for name in scores} == pytest.approx(scores, abs=1e-4)


def mean(scores):
    return {name: np.mean([each[name] for each in scores if name in each]) for name in scores[0]}


def without(label, data):
    return TensorDataset(*data[data.tensors[1] != label])


@pytest.mark.parametrize("size", [1, 2, 40, 600])
@pytest.mark.parametrize(("width", "present"), [(2, 2), (5, 5), (6, 3), (4, 1)])
def test_scores_equal_scikit_learns_with_ties_and_absent_classes(size, width, present):
    generator = torch.Generator().manual_seed(size)
    logits = torch.randint(3, (size, width), generator=generator).float()
    truth = width - 1 - torch.randint(present**2, (size,), generator=generator).sqrt().long()
    scores, _ = Predictions.of_logits(logits, truth, size).scored()
    assert scores == pytest.approx(by_sklearn(logits, truth), abs=1e-4)


def test_naming_only_the_majority_class_does_not_look_fine():
    truth = (torch.arange(100) < 5).long()
    scores, _ = Predictions.of_logits(torch.tensor([[1.0, 0]] * 100), truth, 100).scored()
    assert (scores["top1"], scores["balanced_accuracy"], scores["auroc"]) == (95, 50, 50)


def test_chances_that_would_not_fit_in_memory_leave_the_accuracy(monkeypatch):
    monkeypatch.setattr("flight.evaluation.predictions.MOST_CHANCES", 50)
    with pytest.warns(UserWarning, match="too many examples and classes"):
        row = federation(test_data=SITES).fit(0).metrics.iloc[0]
    assert row["test/top1"] == pytest.approx(expected(Net(), *SITES.values())["top1"])
    assert "test/auroc" not in row


@pytest.mark.parametrize("workers", [1, 2])
def test_sites_are_scored_apart_and_pooled(workers):
    result = federation(test_data=SITES, workers=workers).fit(1)
    row, own = result.metrics.iloc[-1], {name: expected(result.model, SITES[name]) for name in SITES if name}
    assert_scores(row, "test", expected(result.model, *SITES.values()))
    for name, scores in own.items():
        assert_scores(row, f"site/{name}/test", scores)
    assert row["test/auroc_worst_site"] == pytest.approx(min(each["auroc"] for each in own.values()))
    assert row["test/top1_worst"] == row["test/top1_worst_site"] == min(each["top1"] for each in own.values())
    assert row["test/loss_worst_site"] == max(row[f"site/{name}/test/loss"] for name in own)
    assert not any("None" in key for key in row.index)


def test_a_step_scores_each_site_afresh():
    class Counting(Net):
        seen = 0

        def test_step(self, batch, batch_idx):
            self.seen += len(batch[0])

        def on_test_epoch_end(self):
            self.log("seen", float(self.seen))

    for aggregator in (None, Local()):
        row = federation(Counting(), test_data=SITES, aggregator=aggregator).fit(0).metrics.iloc[0]
        assert row[["test/seen", "site/oslo/test/seen", "site/bergen/west/test/seen"]].tolist() == [
            309,
            30,
            270,
        ]


def test_a_site_is_scored_by_its_own_model_or_else_by_all():
    options = {"aggregator": Local(), "client_names": ["a", "oslo", "c"]}
    result = federation(test_data=SITES, **options).fit(2)
    row, models = result.metrics.iloc[-1], [result.client_model(client) for client in range(3)]
    pooled = [expected(model, *SITES.values()) for model in models]
    assert_scores(row, "test", mean(pooled))
    assert row["test/top1_worst"] == pytest.approx(min(each["top1"] for each in pooled))
    assert_scores(row, "site/oslo/test", expected(models[1], SITES["oslo"]))
    assert_scores(row, "site/bergen/west/test", mean([expected(m, SITES["bergen/west"]) for m in models]))


def test_a_run_goes_on_to_the_same_bits_when_its_test_images_are_split_by_site(tmp_path):
    whole = images(300, 7)
    split = {"b": whole.subset(range(0, 300, 3)), "a": whole.subset(range(1, 300, 3))}
    split[None] = whole.subset(range(2, 300, 3))

    def run(rounds, test, folder):
        torch.manual_seed(0)
        model = Supervised(Backbone("mlp", channels=1, size=8, widths=[4]), 3)
        return federation(model, make=images, test_data=test, output=tmp_path / folder).fit(rounds)

    run(1, whole, "split")
    continued, straight = run(2, split, "split"), run(2, whole, "whole")
    keys = ["test/top1", "test/loss", "test/auroc"]
    assert continued.metrics[keys].equals(straight.metrics[keys])
    inputs, truth = split["a"].get_batch(torch.arange(100))
    assert_scores(continued.metrics.iloc[-1], "site/a/test", by_sklearn(continued.model(inputs), truth))
    with pytest.raises(SetupError, match="test_data by site"):
        run(3, {"a": split["b"], "b": split["a"], None: split[None]}, "split")


def test_named_clients_own_sets_are_logged_as_sites(tmp_path):
    held = [points(20, 21), without(0, points(20, 22)), without(0, without(1, points(20, 23)))]
    result = federation(validation_data=held, client_names=["a", "b", "c"], output=tmp_path).fit(1)
    row, scores = result.metrics.iloc[-1], [expected(result.model, data) for data in held]
    assert_scores(row, "val", mean(scores))
    assert_scores(row, "site/b/val", scores[1])
    assert_scores(row, "client/1/val", scores[1])
    assert "client/2/val/auroc" not in row
    assert json.loads((tmp_path / "confusion.json").read_text())["sets"]["val"]["sets_without"] == [2, 1, 0]
    sites, clients = read_runs(tmp_path).site_history(), read_runs(tmp_path).client_history()
    assert sites["site"].tolist() == clients["site"].tolist() == list("abcabc")
    assert sites[["val/top1", "train/loss"]].equals(clients[["val/top1", "train/loss"]])
    assert read_runs(tmp_path).table("site/b/val/top1").frame()["mean"][0] == row["site/b/val/top1"]


def test_the_confusion_matrix_is_saved_and_an_absent_class_is_reported(tmp_path):
    data = without(1, points(60, 9))
    with pytest.warns(UserWarning, match=r"absent.*: dog in test/") as caught:
        model = federation(test_data=data, class_names=["cat", "dog", "elk"], output=tmp_path).fit(2).model
    assert len(caught) == 1
    saved = json.loads((tmp_path / "confusion.json").read_text())
    entry, truth, predicted = saved["sets"]["test"], data.tensors[1], model(data.tensors[0]).argmax(dim=1)
    assert (saved["round"], entry["classes"], entry["absent"]) == (2, ["cat", "dog", "elk"], ["dog"])
    assert entry["matrix"] == sk.confusion_matrix(truth, predicted, labels=range(3)).tolist()
    cat, elk = 100 * sk.recall_score(truth, predicted, labels=[0, 2], average=None)
    assert entry["recall"] == [pytest.approx(cat), None, pytest.approx(elk)]
    federation(output=tmp_path).fit(0, overwrite=True)
    assert not (tmp_path / "confusion.json").exists()


def test_unseen_clients_get_plain_means_and_change_no_weight():
    tests = [points(10, 31), points(50, 32)]
    result = federation(
        Net(dropout=0.5), unseen_data={"x": (None, tests[0]), "y": (points(5), tests[1])}
    ).fit(2)
    row, scores = result.metrics.iloc[-1], [expected(result.model, data) for data in tests]
    assert_scores(row, "unseen", mean(scores))
    assert_scores(row, "unseen/site/y", scores[1])
    assert row["unseen/top1_worst"] == pytest.approx(min(each["top1"] for each in scores))
    plain = federation(Net(dropout=0.5)).fit(2)
    assert_same(copied(result.model), copied(plain.model))
    assert row["bytes/total"] == plain.metrics["bytes/total"].iloc[-1]


def descended(model, data, steps, names):
    model = deepcopy(model)
    optimizer = torch.optim.SGD([p for name, p in model.named_parameters() if name.startswith(names)], lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        model.training_step(data.tensors, 0).backward()
        optimizer.step()
    return model


@pytest.mark.parametrize("workers", [1, 2])
def test_fine_tuning_adapts_the_unseen_and_keeps_a_global_score(workers):
    own, tested, held = points(4, 30), points(40, 31), [points(20, 40 + client) for client in range(3)]
    options = {
        "test_data": SITES,
        "validation_data": held,
        "unseen_data": [(own, tested), (points(4), tested)],
    }
    result = federation(rules=[FineTune(epochs=3)], workers=workers, **options).fit(1)
    row, adapted = result.metrics.iloc[-1], [descended(result.model, d, 3, "") for d in (own, points(4))]
    assert_scores(row, "unseen", mean([expected(model, tested) for model in adapted]))
    assert_scores(row, "global/test", expected(result.model, *SITES.values()))
    assert_scores(row, "global/site/oslo/test", expected(result.model, SITES["oslo"]))
    assert_scores(row, "global/val", mean([expected(result.model, data) for data in held]))
    assert_scores(row, "val", mean([expected(result.client_model(c), held[c]) for c in range(3)]))


def test_an_unseen_client_trains_its_private_head_from_the_initial_one():
    own, tested = points(4, 30), points(40, 31)
    result = federation(rules=[FedPer()], unseen_data=[(own, tested)], test_data=tested).fit(2)
    model = result.client_model(0)
    model.head = Net().head
    loss = descended(model, own, 1, "head").training_step(tested.tensors, 0)
    assert result.metrics["unseen/loss"].iloc[-1] == pytest.approx(loss.item())
    assert "global/test/top1" not in result.metrics


@pytest.mark.parametrize("rule", [FedBN, FedPer, FedRep, Ditto, FineTune])
def test_adapting_changes_no_clients_model_and_needs_data(rule):
    def run(**options):
        return federation(Net(norm=True, dropout=0.5), rules=[rule()], **options).fit(2)

    assert_same(*(copied(run(unseen_data=u).client_model(0)) for u in (None, [(points(9, 5), points(9, 6))])))
    with pytest.raises(SetupError, match=f"no adaptation set. Give it one for {rule.__name__}"):
        run(unseen_data=[(None, points(9, 6))])


def test_adapting_on_the_test_examples_is_named():
    with pytest.warns(UserWarning, match="oslo adapts on 9 of its 9 test examples"):
        federation(rules=[FineTune()], unseen_data={"oslo": (data := points(9, 6), data)}).check(1)


def test_without_a_global_model_every_clients_model_meets_the_unseen():
    result = federation(aggregator=Local(), unseen_data=[(None, tested := points(40, 31))]).fit(1)
    scores = [expected(result.client_model(client), tested) for client in range(3)]
    assert_scores(result.metrics.iloc[-1], "unseen", mean(scores))


def test_an_untrained_private_head_is_named():
    model = Net()
    model.private_modules = ("head",)
    with pytest.warns(UserWarning, match="untrained values of head.bias"):
        federation(model, unseen_data=[(None, points(9, 31))]).check(1)


@pytest.mark.parametrize("has_bank", [True, False])
def test_an_encoder_is_scored_by_its_neighbours(has_bank, tmp_path):
    bank, own, sites = pictures(30, 7), pictures(21, 8), {"a": pictures(20, 9), "b": pictures(10, 10)}
    options = {"knn_data": (bank, ConcatDataset(sites.values())), "test_data": sites} if has_bank else {}
    options |= {"unseen_data": [(own, sites["b"])], "output": tmp_path}
    result = federation(encoder_model(), [8], pictures, **options).fit(1)
    row, (voters, labels), (queries, truth) = (
        result.metrics.iloc[-1],
        (bank if has_bank else own)[:],
        sites["b"][:],
    )
    predicted = knn_predict(result.model.encode(queries), result.model.encode(voters), labels, 200, 0.1)
    assert row["unseen/balanced_accuracy"] == pytest.approx(
        100 * sk.balanced_accuracy_score(truth, predicted)
    )
    if has_bank:
        assert (row["site/b/test/top1"], row["test/top1"]) == (row["unseen/top1"], row["knn/top1"])
        assert "test/top1" not in str(read_runs(tmp_path).table())
        assert summary_of(tmp_path)["best"]["metric"] == "knn/top1"
        federation(test_data=points(9, 9), output=(other := tmp_path.with_name("classifier"))).fit(1)
        assert read_runs(tmp_path, other).table().frame()["mean"].count() == 2
        assert read_runs(tmp_path, other).table("test/top1").frame()["mean"].count() == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"test_data": {}}, "are empty"),
        ({"test_data": {1: points(3), "1": points(3)}}, "name 1 twice"),
        ({"test_data": {"a": 3}}, r"test_data\['a'\]"),
        ({"client_names": ["a", "b"]}, "2 names for 3 clients"),
        ({"client_names": ["a", "b", None]}, "name None"),
        ({"client_names": list("abc"), "unseen_data": {"a": (None, points(3))}}, "trains or is unseen"),
        ({"unseen_data": [points(2)]}, "no pair"),
        ({"unseen_data": (points(2), points(2))}, "no pair"),
        ({"unseen_data": [(None, points(0))]}, "empty test set"),
        ({"test_data": points(9, 9), "class_names": ["a", "b"]}, "class_names has 2"),
    ],
)
def test_bad_input_is_refused_before_training(options, message):
    with pytest.raises(SetupError, match=message):
        federation(**options).fit(0)


def test_unseen_scores_choose_no_round_and_every_score_has_a_direction():
    with pytest.raises(SetupError, match="test data"):
        EarlyStopping("unseen/top1")
    EarlyStopping("site/test/val/auroc")
    for name in ("top1", "balanced_accuracy", "macro_f1", "auroc"):
        keys = (f"site/loss/test/{name}", f"unseen/site/x/{name}", f"global/test/{name}_worst_site")
        assert [direction(key) for key in keys] == [1, 1, 1]
    assert direction("site/accuracy/test/odd") == direction("unseen/site/loss/odd") == 0
    assert direction("site/a/test/odd", {"test/odd": -1}) == -1
