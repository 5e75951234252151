import json

import pytest
from safetensors import safe_open
from safetensors.torch import load_file

from flight import SetupError
from flight.aggregators import Local
from flight.models import Backbone, SimCLR
from flight.runfolder.weights import save_model
from flight.tracking import SaveEncoder
from tests.tiny import assert_same, copied, encoder_model, federation, pictures, under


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
