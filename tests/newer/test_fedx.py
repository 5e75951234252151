import pytest
import torch
from torch.utils.data import DataLoader

from flight import Federation, LocalTraining, SetupError
from flight.data import Augment
from flight.functional import fedx_loss
from tests.newer.runs import SIZES, Look, model_of, run_of
from tests.scripted import Cohorts, Watch, close
from tests.tiny import Spy, assert_same, copied, pictures, stored, under


def test_a_step_passes_all_three_batches_together_and_distils_the_encoder_received():
    model, spy, watch = model_of("fedx"), Spy(), Watch()
    model.augment = Augment(crop_min=1.0, flip=0.0, jitter=0.0, greyscale=0.0)
    run_of("fedx", model, make=pictures, local={"steps": 1}, rules=[spy], callbacks=[watch]).fit(2)
    model.load_state_dict(spy.before[2, 1])
    x, xr = spy.batches[2, 1][0][0].chunk(2)
    g2, gr = map(model.encoder.eval(), (x, xr))
    z1, z2, zr = model.encoder.train()(torch.cat([x, x, xr])).chunk(3)
    expected = fedx_loss(z1, z2, zr, model.predictor(z1), model.predictor(z2), g2, gr, 0.1, 0.1)
    close(watch.updates[1][1].metrics["train/loss"], expected, 1e-5)


def test_the_copy_stays_as_received_and_is_neither_sent_nor_stored(tmp_path):
    look, spy = Look(lambda model, visit: copied(model.received)), Spy()
    result = run_of("fedx", rules=[look, spy], output=tmp_path).fit(2)
    for visit, frozen in look.seen.items():
        assert_same(frozen, under("encoder", spy.before[visit]))
    assert {name.partition(".")[0] for name in result._run.weights} == {"encoder", "predictor"}
    assert not stored(tmp_path)["clients"]


def test_the_random_images_are_the_clients_own_distinct_and_new_in_each_step():
    spy, drawn = Spy(), []
    run_of("fedx", make=pictures, rules=[spy], callbacks=[watch := Watch()]).fit(2)
    for (_, client), batches in spy.batches.items():
        own = pictures(SIZES[client], client).tensors[0]
        for images, _ in batches:
            drawn.append(tuple((images[4:, None] == own).flatten(2).all(dim=2).nonzero()[:, 1].tolist()))
    assert len(set(drawn)) == len(drawn) == 12
    assert {len(set(rows)) for rows in drawn} == {4}
    assert watch.updates[0][0].examples == 8


def test_a_part_of_the_clients_is_averaged_with_weights_that_sum_to_one():
    spy = Spy()
    result = run_of("fedx", rules=[spy], sampler=Cohorts([[1, 2]])).fit(1)
    name = "predictor.0.weight"
    close(copied(result.model)[name], (20 * spy.after[1, 1][name] + 9 * spy.after[1, 2][name]) / 29, 1e-6)


def test_loaders_may_bring_pairs_of_views_names_and_a_short_last_batch():
    model, spy = model_of("fedx"), Spy()
    model.augment = None
    data = [[((x, x.flip(2)), "a name") for x, _ in pictures(7, seed)] for seed in range(2)]
    loaders = [DataLoader(each, batch_size=4) for each in data]
    Federation(model, loaders, rules=[spy], local=LocalTraining(), progress=False, accelerator="cpu").fit(1)
    assert [len(x1) for (x1, _), _ in spy.batches[1, 0]] == [8, 6]


def test_it_needs_a_federation():
    with pytest.raises(SetupError, match="Federation"):
        model_of("fedx").training_step(torch.rand(4, 1, 8, 8), 0)
