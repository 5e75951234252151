import math

import pytest
import torch
from lightning import LightningModule
from scipy.stats import norm
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from flight import Federation, LocalTraining, SetupError
from flight.aggregators import Local
from flight.faults import ALIE, IPM, Gaussian, LabelFlip, SignFlip
from tests.references import cases
from tests.scripted import Cohorts, Watch, close, last, scripted, sending


def received(deltas, *faults, **options):
    """What reaches the aggregator in the last round, by client."""
    watch = Watch()
    sending(deltas, callbacks=[*faults, watch], **options)
    return watch.updates[-1]


@cases("bulyan", "faulty_update")
def test_colluding_clients_send_the_reference_vectors(case):
    honest = case["honest_updates"]
    deltas, faulty = [[9.0] * 4, *honest, [-7.0] * 4], [0, len(honest) + 1]
    for fault, name in (
        (ALIE(faulty, case["alie"]["z"]), "alie"),
        (IPM(faulty, case["ipm"]["epsilon"]), "ipm"),
    ):
        updates = received(deltas, fault)
        assert list(updates) == list(range(len(deltas)))
        assert [client for client, update in updates.items() if update.faulty] == faulty
        forged = case[name]["update"]
        close(torch.stack([update.delta for update in updates.values()]), [forged, *honest, forged])


def test_a_sign_flip_acts_on_the_delta_and_not_on_the_weights():
    result = scripted(lambda *_: {"delta": [1.0]}, 2, [100.0], callbacks=[SignFlip([1], scale=10)])
    close(result.model.w, [100 + (1 - 10) / 2])


def test_gaussian_noise_replaces_the_delta_and_is_fresh_for_each_client_and_round():
    watch = Watch()
    sending(torch.full((3, 5000), 50.0), rounds=2, callbacks=[Gaussian([0, 2], scale=3), watch])
    noises = torch.stack([updates[client].delta for updates in watch.updates for client in (0, 2)])
    close(noises.mean(dim=1), [0] * 4, tolerance=0.15)
    close(noises.std(dim=1), [3] * 4, tolerance=0.1)
    close(noises.corrcoef(), torch.eye(4), tolerance=0.05)


@pytest.mark.parametrize(("kind", "with_one"), [(ALIE, 3.0), (IPM, -6.0)])
def test_colluders_cope_with_one_finite_honest_update_or_none(kind, with_one):
    deltas = [[1.0], [3.0], [math.nan]]
    assert received(deltas, kind([0]))[0].delta.item() == with_one
    assert received(deltas, kind([0]), sampler=Cohorts([[0]]))[0].delta.item() == 0
    assert received(deltas, kind([0]), sampler=Cohorts([[1]]))[1].delta.item() == 3


def test_alie_derives_z_from_the_counts():
    deltas = torch.arange(51.0, dtype=torch.float64)[:, None]
    forged = received(deltas, ALIE(range(12), "auto"))[0].delta
    close(forged, [deltas[12:].mean() - norm.ppf(25 / 39) * deltas[12:].std()])
    with pytest.raises(SetupError, match="auto has no value for 3 faulty among 5"):
        received(deltas[:5], ALIE(3, "auto"))


def test_the_faulty_set_is_fixed_and_depends_on_the_seed_alone():
    def faulty(kind, seed):
        first, second = sending(torch.eye(12), rounds=2, callbacks=[kind(3)], seed=seed).metrics[
            "byzantine/clients"
        ][1:]
        assert first == second
        assert len(first) == 3
        return first

    assert faulty(SignFlip, 0) == faulty(IPM, 0) != faulty(SignFlip, 1)


def test_only_the_faulty_clients_of_the_cohort_are_logged():
    result = sending(torch.eye(4), callbacks=[SignFlip([0, 3])], sampler=Cohorts([[1, 3]]))
    assert last(result, "byzantine/clients") == [3]


class Classifier(LightningModule):
    def __init__(self):
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(4))

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.logits.expand(len(batch[1]), 4), batch[1], ignore_index=-1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


def train(labels, *callbacks, model=None):
    data = [TensorDataset(torch.zeros(len(own)), torch.tensor(own)) for own in labels]
    local = LocalTraining(epochs=2, loop="lean")
    federation = Federation(model or Classifier(), data, callbacks=callbacks, local=local, progress=False)
    return federation.fit(rounds=2).model.logits


def test_a_label_flip_is_honest_training_on_mirrored_labels():
    flipped = train([[0, 0, 1, -1], [0, 2, 2]], LabelFlip([0], classes=4))
    assert torch.equal(flipped, train([[3, 3, 2, -1], [0, 2, 2]]))


def test_each_client_flips_among_its_own_classes_also_in_dict_batches():
    seen = []

    class Reader(Classifier):
        def __init__(self, client):
            super().__init__()
            self.classes = 2 + 2 * client

        def training_step(self, batch, batch_idx):
            seen.append(batch["labels"].tolist())
            return self.logits.sum()

    data, local = [[{"labels": 0}] * 2] * 2, LocalTraining(loop="lean")
    Federation(
        lambda client: Reader(client), data, callbacks=[LabelFlip(2)], local=local, progress=False
    ).fit(1)
    assert seen == [[1, 1], [3, 3]]


def test_a_label_flip_that_cannot_work_is_refused():
    label_free = Classifier()
    label_free.uses_labels = False
    with pytest.raises(SetupError, match="reads no labels"):
        train([[0, 1]], LabelFlip(classes=4), model=label_free)
    with pytest.raises(SetupError, match="number of classes"):
        train([[0, 1]], LabelFlip())
    with pytest.raises(SetupError, match="label 3, but only 2 classes"):
        train([[0, 3]], LabelFlip(classes=2))
    with pytest.raises(SetupError, match="whole-number labels"):
        sending([[0.0]], callbacks=[LabelFlip(classes=2)])


@pytest.mark.parametrize("clients", [4, [3], -1, 0.2, [1, 1], "two"])
def test_an_impossible_faulty_set_is_refused(clients):
    with pytest.raises(SetupError, match=r"byzantine\.clients"):
        received(torch.eye(3), SignFlip(clients))


def test_faults_are_refused_where_clients_send_nothing():
    with pytest.raises(SetupError, match="clients send nothing"):
        received(torch.eye(3), SignFlip(), aggregator=Local())
