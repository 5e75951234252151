from copy import deepcopy

import pytest
import torch
from torch.nn import functional as F

from flight import Callback, SetupError
from flight.aggregators import FedBuff, Local
from flight.data import Augment
from flight.functional import orchestra_centroids, orchestra_loss
from flight.models.rotation import turned
from tests.newer.runs import SIZES, Look, model_of, run_of
from tests.scripted import Cohorts, Watch, close
from tests.tiny import Spy, assert_same, copied, pictures, stored

KEY = "orchestra_centroids"


def centroids(model, visit):
    return model.centroids.clone()


def unaugmented(**options):
    model = model_of("orchestra", **options)
    model.augment = Augment(crop_min=1.0, flip=0.0, jitter=0.0, greyscale=0.0)
    return model


def test_the_target_follows_first_and_the_online_encoder_sees_one_plain_view():
    model, spy, watch = unaugmented(momentum=0.75), Spy(), Watch()
    look = Look(lambda model, visit: (model.centroids.clone(), model.remembered.clone()))
    run_of("orchestra", model, make=pictures, local={"steps": 1}, rules=[spy, look], callbacks=[watch]).fit(2)
    model.load_state_dict(spy.before[2, 1])
    for follower, leader in zip(model.target.parameters(), model.encoder.parameters(), strict=True):
        follower.copy_(0.75 * follower + 0.25 * leader.detach())
    x, (sent, memory) = spy.batches[2, 1][0][0], look.seen[2, 1]
    t = model.target(x)
    close(watch.updates[1][1].metrics["train/loss"], orchestra_loss(model.encoder(x), t, sent), 1e-4)
    close(memory, torch.cat([torch.zeros(6, 4), F.normalize(t)]), 1e-4)
    passes = [spy.after[1, 0][f"{part}.projector.1.num_batches_tracked"] for part in ("target", "encoder")]
    assert passes == [1, 2]  # the second is the turned view, and the first query has left no trace


def test_the_server_clusters_the_last_rounds_uploads_from_its_last_centroids():
    look, watch = Look(centroids), Watch()
    run_of("orchestra", rules=[look], callbacks=[watch], sampler=Cohorts([[0, 1], [0, 2], [1]])).fit(3)
    close(look.seen[1, 0].norm(dim=1), [1.0] * 4, 1e-6)  # they were clustered before any training
    for round, client in ((2, 0), (3, 1)):
        points = torch.cat([update.replies[KEY] for update in watch.updates[round - 2].values()])
        assert torch.equal(
            look.seen[round, client], orchestra_centroids(points, look.seen[round - 1, 0], steps=4)
        )


def test_the_target_is_averaged_only_centroids_travel_with_it_and_clients_keep_nothing(tmp_path):
    spy, watch = Spy(), Watch()
    result = run_of("orchestra", rules=[spy], callbacks=[watch], output=tmp_path).fit(2)
    name = "target.projector.0.weight"
    mean = sum(size * spy.after[1, client][name] for client, size in enumerate(SIZES)) / sum(SIZES)
    close(spy.before[2, 0][name], mean, 1e-6)
    assert {key: value.shape for key, value in watch.updates[0][0].replies.items()} == {KEY: (3, 4)}
    weights, up, down = result._run.weights.nbytes, 3 * 4 * 4, 4 * 4 * 4
    assert result.metrics["bytes/up"][1:].tolist() == [3 * (weights + 2 * up), 3 * (weights + up)]
    assert result.metrics["bytes/down"][1:].tolist() == [3 * (weights + down)] * 2
    assert not stored(tmp_path)["clients"]
    assert result.model.backbone is result.model.encoder.backbone


@pytest.mark.parametrize(
    ("batch", "rows"), [(2, 2), (16, 3)], ids=["fewer rows than centroids", "over the memory"]
)
def test_only_real_rows_are_clustered(batch, rows):
    watch = Watch()
    run_of("orchestra", sizes=(17, 17), local={"steps": 1, "batch_size": batch}, callbacks=[watch]).fit(1)
    close(watch.updates[0][0].replies[KEY].norm(dim=1), [1.0] * rows, 1e-6)


def test_the_first_clustering_waits_for_a_round_with_clients():
    class Absent(Callback):
        def on_round_start(self, round):
            for client in round.cohort if round.number == 1 else ():
                round.excuse(client)

    look = Look(centroids)
    run_of("orchestra", rules=[look], callbacks=[Absent()]).fit(2)
    close(look.seen[2, 0].norm(dim=1), [1.0] * 4, 1e-6)


def test_a_second_fit_starts_without_the_first_ones_centroids():
    federation = run_of("orchestra")
    assert_same(copied(federation.fit(2).model), copied(federation.fit(2).model))


def test_a_function_may_build_the_modules():
    model = model_of("orchestra")
    runs = [run_of("orchestra", given).fit(1) for given in (model, lambda client: deepcopy(model))]
    assert_same(*(copied(result.model) for result in runs))


def test_too_few_points_for_the_centroids_give_a_warning():
    with pytest.warns(UserWarning, match="9 points for its 10 centroids"):
        run_of("orchestra", model_of("orchestra", clusters=10)).check(1)


@pytest.mark.parametrize(
    "options", [{"aggregator": Local()}, {"aggregator": FedBuff(2)}, {"send_frozen": False}]
)
def test_what_cannot_serve_it_is_refused(options):
    with pytest.raises(SetupError, match="Orchestra"):
        run_of("orchestra", **options).check(1)


def test_each_image_is_turned_as_its_label_says():
    torch.manual_seed(0)
    images, turns = turned(plain := torch.rand(40, 2, 3, 3))
    assert set(turns.tolist()) == {0, 1, 2, 3}
    assert all(
        torch.equal(a, b.rot90(n, (1, 2))) for a, b, n in zip(images, plain, turns.tolist(), strict=True)
    )
    with pytest.raises(SetupError, match=r"square.*model.rotation=false"):
        turned(torch.rand(2, 1, 3, 4))
