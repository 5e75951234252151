import pytest
import torch
from sklearn import metrics as sk

import flight
from flight.data import load_images
from flight.evaluation.encoders import SavedEncoder
from flight.evaluation.finetune import finetune
from flight.evaluation.linear import linear_logits
from flight.evaluation.protocols import score

CPU = torch.device("cpu")
WORDS = "data=digits data.limit=200 data.test_limit=100 data.size=8 backbone.widths=[8,16] clients=2 rounds=0 knn.k=10"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scores") / "run"
    flight.build([*WORDS.split(), "wandb.mode=disabled", "accelerator=cpu", f"output={folder}"]).fit()
    return folder


def test_an_evaluation_stores_the_scores_that_follow_from_its_confusion_matrix(run):
    outcome = flight.evaluate_run(run, ["protocol=knn"])
    metrics, confusion = outcome.entry["metrics"], outcome.entry["details"]["confusion"]
    assert metrics["eval/knn/balanced_accuracy"] == pytest.approx(sum(confusion["recall"]) / 10)
    assert torch.tensor(confusion["matrix"]).trace() == pytest.approx(outcome.top1)  # of 100 images
    assert f"auroc {metrics['eval/knn/auroc']:.2f}" in str(outcome)


@pytest.mark.parametrize("protocol", ["linear", "finetune"])
def test_a_class_that_was_not_learnt_counts_as_missed(run, protocol):
    data = load_images("digits", limit=200, test_limit=100, size=8, seed=0)
    labelled, truth = data.train.subset((data.train.labels % 9 > 0).nonzero().flatten()), data.test.labels
    encoder, chances = SavedEncoder(run / "model.safetensors", 0), torch.zeros(100, 10).double()
    train, test = (part.get_batch(torch.arange(len(part)))[0] for part in (labelled, data.test))
    if protocol == "linear":
        options = {"epochs": 20, "batch_size": 64, "lr": 0.01, "min_steps": 0, "standardize": True}
        features = (encoder.encode(images).detach() for images in (test, train))
        chances[:, 1:9] = linear_logits(*features, labelled.labels, **options, seed=0)[1].double().softmax(1)
    else:
        options = {"epochs": 1}
        chances[:, :9] = finetune(encoder.backbone, labelled, **options)(test).detach().double().softmax(1)
    scores, _ = score(encoder, labelled, data.test, protocol, options, 0, CPU)
    expected = [
        sk.balanced_accuracy_score(truth, chances.argmax(1)),
        sk.f1_score(truth, chances.argmax(1), average="macro"),
        sk.roc_auc_score(truth, chances, multi_class="ovr"),
    ]
    assert [scores[name] / 100 for name in ("balanced_accuracy", "macro_f1", "auroc")] == pytest.approx(
        expected
    )
