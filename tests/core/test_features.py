"""What a rule sees of a step's features."""

import pytest
import torch
from torch import nn

from flight import SetupError
from flight.core.features import FeatureRule, feature_paths
from flight.models import BYOL, MoCo, SimCLR, SimSiam
from tests.tiny import Net, encoder_model, federation, images


class Look(FeatureRule):
    def __init__(self, reads_projections=False):
        self.reads_projections, self.seen = reads_projections, []

    def extra_loss(self, model, batch, visit):
        views = self.features(model, visit)
        if self.reads_projections:
            views += self.projections(model, visit)
        assert all(view.requires_grad for view in views)
        self.seen.append([tuple(view.shape) for view in views])


class ThirdView(SimCLR):
    def loss(self, x1, x2):
        return self.encoder(torch.cat([x1, x2, x1.flip(3)])).square().mean()


@pytest.mark.parametrize("loop", ["lean", "lightning"])
@pytest.mark.parametrize("kind", [BYOL, MoCo, SimCLR, SimSiam, ThirdView])
def test_each_online_view_is_seen_once_however_the_module_passes_them(kind, loop):
    model, rule = encoder_model(kind), Look(reads_projections=True)
    federation(model, [7], images, {"loop": loop, "drop_last": False}, rules=[rule]).fit(1)
    width = model.backbone.width
    assert rule.seen == [[(size, width)] * 2 + [(size, 4)] * 2 for size in (4, 3)]


class Teaching(Net):
    feature_modules = ("body", "head")

    def training_step(self, batch, batch_idx):
        with torch.no_grad():
            self(batch[0])
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize(("model", "shapes"), [(Net, [(4, 6)]), (Teaching, [(4, 6), (4, 3)])])
def test_a_users_module_offers_its_heads_input_or_the_layers_that_it_names(model, shapes):
    rule = Look(reads_projections=len(shapes) == 2)
    federation(model(), [4], rules=[rule]).fit(1)
    assert rule.seen == [shapes]


def test_a_students_backbone_is_told_from_its_frozen_teachers():
    def network():
        return nn.ModuleDict({"backbone": nn.Linear(2, 2), "projector": nn.Linear(2, 2)})

    model = nn.ModuleDict({"teacher": network(), "student": network()})
    assert feature_paths(model) == (None, None)
    model.teacher.requires_grad_(False)
    assert feature_paths(model) == ("student.backbone", "student.projector")


def test_a_module_without_features_is_refused_at_start_up():
    bare, misnamed, unused = Net(), Net(), Net()
    bare.last = bare.head
    del bare.head
    misnamed.feature_modules, unused.backbone = ("trunk",), nn.Identity()
    for model, rule, message in [
        (bare, Look(), "offers none.*body, last"),
        (Net(), Look(reads_projections=True), "projector's output"),
        (misnamed, Look(), "trunk"),
    ]:
        with pytest.raises(SetupError, match=message):
            federation(model, rules=[rule]).check(1)
    with pytest.raises(SetupError, match="does not call that layer"):
        federation(unused, rules=[Look()]).fit(1)
