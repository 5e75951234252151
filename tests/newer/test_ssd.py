import pytest
import torch

from flight import SetupError
from flight.functional import align_uniform_loss, ssd_distillation_loss, ssd_separation_loss
from flight.models import SSD
from tests.newer.runs import Look, model_of, run_of
from tests.scripted import Cohorts, close
from tests.tiny import assert_same, copied, encoder_model


def directions(cohorts, **options):
    look = Look(lambda model, visit: model.directions.clone())
    run_of("ssd", rules=[look], sampler=Cohorts(cohorts), **options).fit(len(cohorts))
    return look.seen


def test_a_client_keeps_its_own_orthonormal_directions_whoever_else_is_drawn():
    seen = directions([[0, 1, 2], [2], [1, 2]])
    every = torch.cat([seen[1, client] for client in range(3)], dim=1)
    close(every.T @ every, torch.eye(6), 1e-6)
    assert all(torch.equal(own, seen[1, client]) for (_, client), own in seen.items())
    assert not torch.equal(directions([[0]], seed=1)[1, 0], seen[1, 0])


def test_columns_that_do_not_divide_among_the_clients_are_left_over():
    assert directions([[3]], sizes=[8] * 4)[1, 3].shape == (6, 1)


def test_the_loss_adds_the_three_terms():
    model, views = model_of("ssd"), torch.rand(2, 5, 1, 8, 8)
    model.directions = torch.eye(6)[:, :2]
    h = [model.encode(x) for x in views]
    z = [model.project(each) for each in h]
    separation = sum(ssd_separation_loss(each, model.directions) for each in z) / 2
    distillation = sum(map(ssd_distillation_loss, h, z)) / 2
    close(model.loss(*views), align_uniform_loss(*z) + separation + 0.1 * distillation, 1e-6)


def test_a_lone_client_has_nothing_to_separate_from():
    models = model_of("ssd"), model_of("ssd", separation=0.0)
    assert_same(*(copied(run_of("ssd", model, sizes=[8]).fit(1).model) for model in models))


def test_another_output_width_and_more_clients_than_directions_are_refused():
    with pytest.raises(SetupError, match=r"model.out=4.*6 features"):
        encoder_model(SSD)
    with pytest.raises(SetupError, match=r"7 clients.*only 6"):
        run_of("ssd", sizes=[8] * 7).check(1)
