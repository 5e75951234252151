import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier
from torch.utils.data import Subset, TensorDataset

from flight.aggregators import Local
from flight.evaluation import KNNMonitor, knn
from flight.functional import knn_predict
from tests.references import cases
from tests.tiny import Net, encoder_model, federation, pictures, points


@cases("knn")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_predictions_match_the_reference(case, dtype):
    queries, bank = (torch.tensor(case[f"{name}_features"], dtype=dtype) for name in ("query", "bank"))
    labels, settings = torch.tensor(case["bank_labels"]), (case["k"], case["temperature"])
    assert knn_predict(queries, bank, labels, *settings).tolist() == case["predicted_labels"]
    accuracy = knn.knn_accuracy(queries, torch.tensor(case["query_labels"]), bank, labels, *settings)
    assert accuracy == pytest.approx(case["accuracy_percent"])


def by_scikit_learn(queries, bank, labels, k, temperature=0.1):
    def weights(distances):
        return torch.tensor(-distances / temperature).exp().numpy()

    return KNeighborsClassifier(k, metric="cosine", weights=weights).fit(bank, labels).predict(queries)


def test_blocks_give_scikit_learns_answer(monkeypatch):
    monkeypatch.setattr(knn, "BANK_BLOCK", 17)
    monkeypatch.setattr(knn, "QUERY_BLOCK", 7)
    (bank, labels), (queries, _) = points(200).tensors, points(60, 1).tensors
    assert (
        knn_predict(queries, bank, labels, 25, 0.1).tolist()
        == by_scikit_learn(queries, bank, labels, 25).tolist()
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_a_cold_temperature_and_too_large_a_k_still_find_the_nearest(dtype):
    bank = torch.eye(50).to(dtype)
    assert knn_predict(bank, bank, torch.arange(50), 200, 0.001).tolist() == list(range(50))


def test_a_tie_goes_to_the_lowest_class():
    assert knn_predict(torch.ones(1, 2), torch.eye(2), torch.tensor([7, 3]), 2, 0.1).item() == 3


@pytest.mark.parametrize("layer", ["backbone", "projector"])
def test_the_monitor_scores_the_final_model_and_stores_its_settings(layer):
    bank, queries = pictures(50, 5), pictures(40, 6)
    result = federation(
        encoder_model(), [8], pictures, callbacks=[KNNMonitor(bank, queries, layer=layer)]
    ).fit(1)
    encode = result.model.encoder if layer == "projector" else result.model.encode
    with torch.no_grad():
        features = [encode(data.tensors[0]).double() for data in (queries, bank)]
    right = by_scikit_learn(*features, bank.tensors[1], 50) == queries.tensors[1].numpy()
    row = result.metrics.iloc[-1]
    assert row["knn/top1"] == pytest.approx(100 * right.mean())
    assert (row["knn/k"], row["knn/temperature"], row["knn/layer"]) == (50, 0.1, layer)


@pytest.mark.parametrize("part", [lambda data: data, lambda data: Subset(data, [9, 2, 4])])
def test_a_query_is_never_its_own_neighbour(part):
    data = TensorDataset(points(10).tensors[0], torch.arange(10))  # only an item itself has its label
    row = federation(Net(), knn_data=(data, part(data))).fit(0).metrics.iloc[0]
    assert (row["knn/top1"], row["knn/k"]) == (0, 9)


def test_stand_alone_clients_are_scored_one_by_one():
    bank, queries = points(60, 5), points(40, 6)
    result = federation(Net(lr=2.0), aggregator=Local(), knn_data=(bank, queries)).fit(1)
    row, scores = result.metrics.iloc[-1], []
    for client in range(3):
        features = [result.client_model(client).encode(data.tensors[0]).detach() for data in (queries, bank)]
        scores.append(
            100 * (by_scikit_learn(*features, bank.tensors[1], 60) == queries.tensors[1].numpy()).mean()
        )
    assert [row[f"client/{client}/knn/top1"] for client in range(3)] == pytest.approx(scores)
    assert row["knn/top1"] == pytest.approx(sum(scores) / 3)
