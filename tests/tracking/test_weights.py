import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from flight import Callback, SetupError
from flight.aggregators import Local
from flight.evaluation.encoders import SavedEncoder
from flight.models import Backbone, SimCLR, Supervised
from flight.runfolder.weights import save_model
from flight.tracking import SaveEncoder, load_weights
from tests.tiny import Net, assert_same, copied, encoder_model, federation, pictures, under


def test_encoders_are_saved_on_schedule_with_their_architecture(tmp_path):
    saver = SaveEncoder(every=2, predictor=True)
    model = federation(encoder_model(), [4], pictures, callbacks=[saver], output=tmp_path).fit(3).model
    assert sorted(path.stem for path in (tmp_path / "encoders").iterdir()) == ["round-000002", "round-000003"]
    path = tmp_path / "encoders" / "round-000003.safetensors"
    with safe_open(path, "pt") as file:
        backbone = Backbone(**json.loads(file.metadata()["architecture"]))
    backbone.load_state_dict(under("backbone", load_file(path)))
    assert_same(copied(backbone), copied(model.backbone))
    assert_same(under("predictor", load_file(path)), copied(model.predictor))
    assert_same(load_file(tmp_path / "model.safetensors"), copied(model))


def test_equal_weights_give_equal_files(tmp_path):
    model, files = encoder_model(), set()
    for _ in range(20):
        save_model(tmp_path / "model.safetensors", model, 3)
        files.add((tmp_path / "model.safetensors").read_bytes())
    assert len(files) == 1


def test_stand_alone_clients_each_get_their_files(tmp_path):
    options = {"aggregator": Local(), "callbacks": [SaveEncoder()], "output": tmp_path}
    own = federation(encoder_model(), [4, 4], pictures, **options).fit(1).client_model(1)
    assert_same(load_file(tmp_path / "clients" / "1.safetensors"), copied(own))
    assert_same(load_file(tmp_path / "encoders" / "round-000001" / "1.safetensors"), copied(own.encoder))
    assert not (tmp_path / "model.safetensors").exists()


def test_a_predictor_that_does_not_exist_cannot_be_saved():
    with pytest.raises(SetupError, match="no `predictor`"):
        federation(encoder_model(SimCLR), [4], pictures, callbacks=[SaveEncoder(predictor=True)]).fit(1)


def test_the_last_encoder_is_saved_when_a_later_callback_stops_the_run(tmp_path):
    class Enough(Callback):
        def on_round_end(self, round):
            round.stop("enough")

    federation(encoder_model(), [4], pictures, callbacks=[SaveEncoder(), Enough()], output=tmp_path).fit(5)
    assert [path.stem for path in (tmp_path / "encoders").iterdir()] == ["round-000001"]


@pytest.mark.parametrize("room", [2**25, 0])
@pytest.mark.parametrize("extra", [torch.arange(3), {"count": 4, "sums": [torch.ones(2)]}])
def test_a_file_holds_extra_state_and_the_buffers_that_state_dict_leaves_out(
    extra, room, tmp_path, monkeypatch
):
    class Stateful(Net):
        def __init__(self, extra, shift):
            super().__init__()
            self.extra = extra
            self.head.register_buffer("shift", shift, persistent=False)

        def get_extra_state(self):
            return self.extra

        def set_extra_state(self, state):
            self.extra = state

    monkeypatch.setattr("flight.runfolder.weights._MOST_IN_METADATA", room)
    save_model(path := tmp_path / "model.safetensors", Stateful(extra, torch.arange(3.0)), 1)
    load_weights(loaded := Stateful(None, torch.zeros(3)), path)
    assert_same([loaded.extra, loaded.head.shift], [extra, torch.arange(3.0)])
    assert "head.shift" not in loaded.state_dict().keys() | load_file(path).keys()
    with pytest.raises(SetupError, match="does not fit"):
        load_weights(Net(), path)


def test_a_backbone_that_its_architecture_does_not_rebuild_is_refused(tmp_path):
    class Inverting(Backbone):
        def forward(self, images):
            return super().forward(1 - images)

    shape = {"channels": 1, "size": 8, "widths": [16]}
    swapped, shifted = Backbone("cnn", **shape), Backbone("mlp", **shape, mean=[0.5], std=[0.2])
    swapped.net[2] = torch.nn.Tanh()
    shifted.mean += 1
    for backbone in (Inverting("mlp", **shape), swapped, shifted):
        save_model(tmp_path / "model.safetensors", Supervised(backbone, 3), 1)
        with pytest.raises(SetupError, match="gives other features"):
            SavedEncoder(tmp_path / "model.safetensors", 1)


def test_a_module_that_does_more_than_call_its_backbone_is_doubted(tmp_path):
    class Centring(Supervised):
        def encode(self, images):
            return self.backbone(images - 0.5)

    for kind, doubts in ((Supervised, 0), (Centring, 1)):
        save_model(tmp_path / "model.safetensors", kind(Backbone("mlp", channels=1, size=8), 3), 1)
        assert len(SavedEncoder(tmp_path / "model.safetensors", 1).doubts) == doubts
