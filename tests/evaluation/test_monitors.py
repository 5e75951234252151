import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import TensorDataset
from torchmetrics import MeanAbsoluteError

from flight import Callback, ClientRule, SetupError
from flight.aggregators import Local
from flight.analysis import read_runs
from flight.evaluation import EarlyStopping, KNNMonitor
from flight.evaluation.features import effective_rank, spread
from flight.evaluation.knn import outvoted
from tests.tiny import Net, encoder_model, federation, pictures, points, summary_of


def accuracy(model, data):
    return 100 * (model(data.tensors[0]).argmax(dim=1) == data.tensors[1]).double().mean().item()


def test_test_scores_weigh_every_example_alike():
    data = points(259, 9)  # a full batch and a short one
    result = federation(test_data=data).fit(2)
    row = result.metrics.iloc[-1]
    assert row["test/top1"] == pytest.approx(accuracy(result.model, data))
    assert row["test/loss"] == pytest.approx(
        F.cross_entropy(result.model(data.tensors[0]), data.tensors[1]).item()
    )


def test_the_global_model_is_scored_on_every_clients_hold_out():
    held = [points(size, size) for size in (7, 11, 30)]
    result = federation(validation_data=held, clients_per_round=1).fit(1)
    scores, row = [accuracy(result.model, data) for data in held], result.metrics.iloc[-1]
    assert [row[f"client/{client}/val/top1"] for client in range(3)] == pytest.approx(scores)
    expected = [np.mean(scores), np.std(scores), min(scores)]
    assert [row["val/top1"], row["val/top1_std"], row["val/top1_worst"]] == pytest.approx(expected)


def test_an_encoder_is_scored_on_hold_outs_by_the_clients_own_examples():
    held = [pictures(3, 0), pictures(3, 1)]  # the very images that the two clients train on
    row = federation(encoder_model(), [3, 3], pictures, validation_data=held).fit(0).metrics.iloc[0]
    assert row["val/top1_worst"] == 100


def test_a_modules_own_test_step_is_logged():
    class Own(Net):
        task_name = "mine"

        def __init__(self):
            super().__init__()
            self.error = MeanAbsoluteError()

        def test_step(self, batch, batch_idx):
            self.error.update(batch[0][:, 0], batch[0][:, 1])
            self.log("test_error", self.error)

    sets = [points(40, seed) for seed in range(3)]
    row = federation(Own(), client_test_data=sets).fit(1).metrics.iloc[-1]
    errors = [(data.tensors[0][:, 0] - data.tensors[0][:, 1]).abs().mean().item() for data in sets]
    assert [row[f"client/{client}/test/error"] for client in range(3)] == pytest.approx(errors)
    assert row["task/mine/test/error"] == pytest.approx(np.mean(errors))
    assert "test/top1" not in row  # beside a step, `forward` need not give logits
    Own.classes = 3
    assert federation(Own(), client_test_data=sets).fit(0).metrics["test/top1"][0] > 0


def test_scoring_passes_batches_through_the_modules_transfer_hooks():
    class Hooked(Net):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            modes.add((self.training, self.trainer.training))
            return [batch[0] - 5, batch[1]]

        def train(self, mode=True):  # as written to freeze layers, with no return
            super().train(mode)

    def shifted(size, seed):
        x, y = points(size, seed).tensors
        return TensorDataset(x + 5, y)

    def scores(model, make):
        data = {"test_data": make(50, 7), "knn_data": (make(40, 8), make(30, 9))}
        result = federation(model, make=make, **data).fit(2)
        assert not result.model.training
        return result.metrics[["test/loss", "knn/top1", "features/spread"]].to_numpy()

    modes = set()
    assert scores(Hooked(), shifted) == pytest.approx(scores(Net(), points), abs=1e-4)
    assert modes == {(True, True), (False, False)}


def test_spread_and_rank_of_known_features():
    assert (spread(torch.eye(8)), effective_rank(torch.eye(8))) == pytest.approx(((7 / 8) ** 0.5, 8))
    assert (spread(torch.ones(8, 5)), effective_rank(torch.ones(8, 5))) == pytest.approx((0, 1), abs=1e-5)


def test_a_collapse_is_announced_once_with_its_round():
    class Collapse(ClientRule):
        def on_send(self, model, visit):
            if visit.round >= 2:
                model.encoder.projector[-1].bias.fill_(1000)

    with pytest.warns(UserWarning, match="Collapse in round 2: projection") as caught:
        metrics = (
            federation(encoder_model(), [16], pictures, rules=[Collapse()], local={"epochs": 10})
            .fit(3)
            .metrics
        )
    assert len(caught) == 1
    assert metrics["projection/spread"][2] < 0.01 < metrics["projection/spread"][1]


class Scripted(Callback):
    def __init__(self, scores):
        self.scores = scores

    def on_evaluate(self, round):
        round.log("val/top1", self.scores[round.number])


def test_early_stopping_counts_across_a_restart_and_reports_the_best_beside_the_last(tmp_path):
    def run(rounds):
        callbacks = [Scripted([10, 50, 40, 60, 60.5, 55, 20, 99]), EarlyStopping(patience=3, min_delta=1)]
        return federation(callbacks=callbacks, output=tmp_path).fit(rounds)

    run(4)
    assert run(7).metrics["round"].max() == run(9).metrics["round"].max() == 6
    summary = summary_of(tmp_path)
    assert summary["best"] == {"metric": "val/top1", "value": 60.5, "round": 4}
    assert (summary["status"], summary["last"]["val/top1"]) == ("finished", 20)


def test_extending_a_run_does_not_use_up_patience(tmp_path):
    def run(rounds):
        callbacks = [Scripted([10, 0, 50, *[20] * 8]), EarlyStopping(patience=2)]
        return federation(callbacks=callbacks, evaluate_every=2, output=tmp_path).fit(rounds)

    run(3)
    assert run(10).metrics["round"].max() == 6


def test_early_stopping_refuses_test_data_and_a_metric_that_is_not_there():
    with pytest.raises(SetupError, match="test data"):
        EarlyStopping("knn/top1")
    with pytest.raises(SetupError, match=r"partition\.holdout"):
        federation(callbacks=[EarlyStopping()]).fit(1)


def test_a_round_that_turns_out_to_be_the_last_is_evaluated():
    class Stop(Callback):
        def on_round_end(self, round):
            round.stop("enough")

    assert (
        federation(callbacks=[Stop()], test_data=points(9), evaluate_every=5)
        .fit(9)
        .metrics["test/top1"]
        .count()
        == 2
    )


@pytest.mark.parametrize("layer", ["backbone", "projector"])
def test_an_encoders_hold_out_is_scored_with_the_knn_settings(layer):
    held = pictures(40, 5)
    monitor = KNNMonitor(pictures(30, 0), held, k=3, temperature=0.5, layer=layer)  # the client's own images
    options = {"validation_data": [held], "callbacks": [monitor]}
    metrics = federation(encoder_model(), [30], pictures, **options).fit(2).metrics
    assert metrics["val/top1"].tolist() == metrics["knn/top1"].tolist()


@pytest.mark.parametrize("personal", [False, True])
def test_a_k_that_outvotes_a_rare_class_is_announced_once(personal):
    bank = TensorDataset(points(50, 7).tensors[0], (torch.arange(50) < 4).long())
    queries, aggregator = (
        TensorDataset(points(2, 8).tensors[0], torch.arange(2)),
        Local() if personal else None,
    )
    with pytest.warns(UserWarning, match=r"only 4 of class 1\. Set knn\.k=7") as caught:
        federation(knn_data=(bank, queries), aggregator=aggregator).fit(2)
    assert len(caught) == 1
    assert outvoted(torch.arange(2), bank.tensors[1], 7) is None
    assert outvoted(torch.arange(10), torch.arange(95) % 10, 200) is None  # small, but balanced


class Falling(Callback):
    def __init__(self, key):
        self.key = key

    def on_evaluate(self, round):
        round.log(self.key, 9 - round.number)


@pytest.mark.filterwarnings("error:Early stopping")
@pytest.mark.parametrize(("key", "mode"), [("val/error", None), ("val/rmse", None), ("val/x", "min")])
def test_early_stopping_and_compare_follow_a_falling_error(key, mode, tmp_path):
    federation(callbacks=[Falling(key), EarlyStopping(key, 1, mode=mode)], output=tmp_path).fit(3)
    assert summary_of(tmp_path)["best"] == {"metric": key, "value": 6, "round": 3}
    assert read_runs(tmp_path).table(key, best=key).frame()["mean"][0] == 6


def test_early_stopping_maximises_an_unknown_metric_with_a_warning():
    with pytest.warns(UserWarning, match="early_stopping.mode") as caught:
        result = federation(callbacks=[Falling("val/x"), EarlyStopping("val/x", 2)]).fit(5)
    assert (len(caught), result.metrics["round"].max()) == (1, 2)


def test_a_torchmetric_declares_its_direction(tmp_path):
    class Own(Net):
        def __init__(self):
            super().__init__()
            self.miss = MeanAbsoluteError()

        def validation_step(self, batch, batch_idx):
            self.miss.update(self(batch[0]).softmax(dim=1), F.one_hot(batch[1], 3))
            self.log("val_miss", self.miss)

    options = {"validation_data": [points(30, 5 + n) for n in range(3)], "output": tmp_path}
    misses = federation(Own(), callbacks=[EarlyStopping("val/miss", 1)], **options).fit(3).metrics["val/miss"]
    assert len(misses) == 4
    assert read_runs(tmp_path).table("val/miss", best="val/miss").frame()["mean"][0] == misses.min()
