import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.nn import functional as F

from flight import RunError
from flight.core.seeding import seeded
from flight.data import load_images
from flight.evaluation.linear import _fit, linear_predict
from flight.models.backbones import Backbone


@pytest.fixture(scope="module")
def digits():
    """An untrained network's features: so small that a probe without standardisation stays far off."""
    data = load_images("digits")
    with seeded(0), torch.no_grad():
        backbone = Backbone("cnn", channels=1, size=16).eval()
        batches = (part.get_batch(torch.arange(len(part))) for part in (data.train, data.test))
        return [(backbone(images), labels) for images, labels in batches]


def test_it_agrees_with_scikit_learn_to_about_a_point(digits):
    (features, labels), (queries, truth) = digits
    reference = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)).fit(features, labels)
    accuracy = (linear_predict(queries, features, labels) == truth).float().mean().item()
    assert accuracy == pytest.approx(reference.score(queries, truth), abs=0.011)


def test_the_written_out_gradient_is_that_of_cross_entropy():
    features = torch.randn(30, 5, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    targets = (torch.arange(30) % 4).clamp(max=2)
    weight, bias = (torch.zeros(shape, dtype=torch.float64, requires_grad=True) for shape in ((3, 5), (3,)))
    optimizer = torch.optim.Adam([weight, bias], 0.01)
    for _ in range(20):
        optimizer.zero_grad()
        F.cross_entropy(F.linear(features, weight, bias), targets).backward()
        optimizer.step()
    fitted = _fit(features, targets, classes=3, epochs=20, batch_size=64, lr=0.01, seed=0)
    torch.testing.assert_close((fitted[0], fitted[1].flatten()), (weight, bias))


def test_labels_in_sorted_order_do_no_harm(digits):
    (features, labels), (queries, truth) = digits
    order = labels.argsort()
    predicted = linear_predict(
        queries, features[order], labels[order], epochs=3, batch_size=32, lr=0.05, min_steps=0
    )
    assert (predicted == truth).float().mean() > 0.9


def test_a_prediction_does_not_depend_on_the_other_queries(digits):
    (features, labels), (queries, _) = digits
    alone = linear_predict(queries[:50], features, labels, epochs=20, min_steps=0)
    among = linear_predict(torch.cat([queries[:50], queries + 9]), features, labels, epochs=20, min_steps=0)
    assert torch.equal(alone, among[:50])


def test_constant_features_and_gaps_among_the_labels():
    features = torch.tensor([[0.1, -1.0], [0.1, 1.0], [0.1, 2.0]])
    assert linear_predict(features, features, torch.tensor([3, 7, 7]), min_steps=0).tolist() == [3, 7, 7]


def test_features_that_are_not_finite_give_no_score():
    features = torch.tensor([[torch.nan], [1.0]])
    with pytest.raises(RunError, match="not finite"):
        linear_predict(features, features, torch.tensor([0, 1]), epochs=1, min_steps=0)
