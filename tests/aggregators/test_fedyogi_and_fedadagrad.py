import pytest
import torch

from flight import SetupError
from flight.aggregators import FedAdagrad, FedYogi
from tests.scripted import Watch, close, scripted, sending


def second_moments(aggregator):
    """Over deltas of very different lengths, and one coordinate that never moves."""
    scales = [1e-6, 10, 0, 1e-3, 1e3, 1e-9, 1, 1]
    watch = Watch(lambda round: aggregator.moments["second"])

    def play(round, client):
        return {"delta": [scales[round - 1], (-1) ** round * 1e-3, 0]}

    scripted(play, 1, [0.0] * 3, len(scales), aggregator=aggregator, callbacks=[watch])
    return torch.stack(watch.seen)


@pytest.mark.parametrize("beta2", [0.0, 0.5, 0.99])
def test_yogis_second_moment_stays_positive(beta2):
    assert (second_moments(FedYogi(beta2=beta2)) > 0).all()


def test_adagrads_second_moment_never_falls():
    moments = second_moments(FedAdagrad())
    assert (moments.diff(dim=0) >= 0).all()
    close(moments[-1, 1:], [9e-6, 1e-6], 1e-12)


def test_yogi_raises_a_small_second_moment_and_lowers_a_large_one():
    # v starts at 4, and becomes 4 + 16 * 0.75 and 4 - 1 * 0.75.
    result = sending([[4.0, 1.0]], aggregator=FedYogi(lr=1.0, beta1=0.5, beta2=0.25, tau=2.0))
    close(result.model.w.detach(), [2 / (4 + 2), 0.5 / (3.25**0.5 + 2)])


@pytest.mark.parametrize("kind", [FedYogi, FedAdagrad])
@pytest.mark.parametrize("wrong", [{"lr": 0}, {"beta1": 1}, {"tau": 0}, {"tau": "small"}])
def test_bad_settings_are_named(kind, wrong):
    with pytest.raises(SetupError, match=f"aggregator.{next(iter(wrong))}"):
        kind(**wrong)
