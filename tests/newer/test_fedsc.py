import pytest
import torch
from torch.utils.data import TensorDataset

from flight import SetupError
from flight.aggregators import FedDyn, Local
from flight.data import Augment
from flight.functional import fedsc_correlation, fedsc_loss
from tests.newer.runs import SIZES, Look, model_of, run_of
from tests.scripted import Cohorts, Watch, close
from tests.tiny import Spy, assert_same, copied, pictures, stored

MATRIX_BYTES = 4 * 4 * 4


def unaugmented(**options):
    model = model_of("fedsc", **options)
    model.augment = Augment(crop_min=1.0, flip=0.0, jitter=0.0, greyscale=0.0)
    return model


def matrix_of(state, client):
    model = unaugmented().eval()
    model.load_state_dict(state)
    z = model.encoder(pictures(SIZES[client], client).tensors[0])
    return fedsc_correlation(z, z)


def shared(model, visit):
    return model.others.clone(), float(model.alpha)


@pytest.mark.parametrize("aggregator", [None, FedDyn()], ids=["fedavg", "one that scores other weights"])
def test_a_client_gets_the_others_latest_matrices_weighted_by_size(aggregator):
    look, spy, sampler = Look(shared), Spy(), Cohorts([[0], [0, 1], [2]])
    options = {"rules": [look, spy], "sampler": sampler, "aggregator": aggregator}
    run_of("fedsc", unaugmented(), make=pictures, **options).fit(3)
    assert list(look.seen) == [(1, 0), (2, 0), (2, 1), (3, 2)]  # all answer in round 1, and one trains
    sent = {round: state for (round, _), state in spy.before.items()}
    made_in = {1: [1, 1, 1], 2: [2, 2, 1], 3: [2, 2, 3]}
    for (round, client), (others, alpha) in look.seen.items():
        rest = [other for other in range(3) if other != client]
        total = sum(SIZES[other] * matrix_of(sent[made_in[round][other]], other) for other in rest)
        close(others, total / sum(SIZES[other] for other in rest), 1e-6)
        close(alpha, 1 - 0.8 * (round - 1) / 3, 1e-6)


def test_the_step_uses_them():
    look, spy = Look(shared), Spy()
    options = {"rules": [look, spy], "local": {"steps": 1}, "callbacks": [watch := Watch()]}
    run_of("fedsc", model := unaugmented(), make=pictures, **options).fit(2)
    model.load_state_dict(spy.before[2, 1])
    z = model.encoder(spy.batches[2, 1][0][0])
    close(watch.updates[1][1].metrics["train/loss"], fedsc_loss(z, z, *look.seen[2, 1]), 1e-6)


def test_a_matrix_travels_each_way_and_the_weights_once():
    result = run_of("fedsc", sampler=Cohorts([[0], [0, 1]])).fit(2)
    weights = result._run.weights.nbytes
    assert result.metrics["bytes/down"][1:].tolist() == [
        3 * weights + MATRIX_BYTES,
        2 * (weights + MATRIX_BYTES),
    ]
    assert result.metrics["bytes/up"][1:].tolist() == [
        weights + 3 * MATRIX_BYTES,
        2 * (weights + MATRIX_BYTES),
    ]


def test_matrices_lie_in_the_store(tmp_path):
    run_of("fedsc", output=tmp_path).fit(1)
    left = stored(tmp_path)
    assert {key: value.shape for key, value in left["clients"].items()} == {
        f"{client}.fedsc_matrix": (4, 4) for client in range(3)
    }
    assert not [name for name in left["callbacks"] if "FedSC" in name]


def test_without_sharing_or_alone_alpha_is_one_and_nothing_more_is_sent():
    look = Look(lambda model, visit: (model.others, model.alpha))
    results = [
        run_of("fedsc", model_of("fedsc", share=share), sizes, rules=[look]).fit(2)
        for share, sizes in ((False, SIZES), (False, (12,)), (True, (12,)))
    ]
    assert set(look.seen.values()) == {(None, 1.0)}
    assert results[0].metrics["bytes/up"][1] == 3 * results[0]._run.weights.nbytes
    assert_same(*(copied(result.model) for result in results[1:]))


def test_noise_has_the_deviation_asked_for():
    model = type(model := unaugmented())(model.backbone, augment=model.augment, out=40, noise=100.0)
    store = run_of("fedsc", model, local={"clip_norm": 1.0}).fit(1)._run.store
    first, second = (store.get(client, "fedsc_matrix") for client in (0, 1))
    close(first.std(), 100, 6)
    close((first - second).std(), 100 * 2**0.5, 9)


def test_a_client_whose_images_are_not_finite_spoils_no_other():
    def make(size, seed):
        x, y = pictures(size, seed).tensors
        return TensorDataset(x * (torch.nan if seed == 1 else 1), y)

    result = run_of("fedsc", unaugmented(), make=make, non_finite="exclude").fit(2)
    assert result.metrics["updates/accepted"][1:].tolist() == [2, 2]


def test_a_run_is_not_extended_past_the_end_of_alphas_fall(tmp_path):
    run_of("fedsc", output=tmp_path).fit(1)
    with pytest.raises(SetupError, match=r"alpha falls over 1 rounds.*local.schedule_rounds"):
        run_of("fedsc", output=tmp_path).fit(2)


def test_clients_without_a_global_model_cannot_share():
    with pytest.raises(SetupError, match=r"Local has no global model.*model.share=false"):
        run_of("fedsc", aggregator=Local()).check(1)
