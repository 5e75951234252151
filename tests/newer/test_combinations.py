"""What all five methods promise: every loop, other parts beside them, privacy's limits and their published settings."""

import pytest
import torch

from flight import SetupError, load_model
from flight.aggregators import FedU2Client, Median
from flight.conditions import Conditions
from flight.config.compose import load_settings
from flight.evaluation.encoders import SavedEncoder
from flight.experiment.experiment import build
from flight.faults import SignFlip
from flight.models import SSD, Backbone, FedSC, FedX, Orchestra, SimCLRRotation
from flight.privacy import ClientDP
from flight.rules import ClientID, FedDecorr, FedEMA
from flight.runfolder.settings import flatten
from flight.samplers import Multinomial, Poisson
from tests.methods import ENCODER
from tests.newer.runs import METHODS, run_of
from tests.tiny import DEVICES, CrashAt, CrashError, assert_same, outcome, stored

every_method = pytest.mark.parametrize("method", METHODS)


@every_method
@pytest.mark.parametrize("device", DEVICES)
def test_the_loops_give_the_same_bits(method, device):
    loops = [{"loop": "lean"}, {"loop": "lightning"}, {"loop": "graph", "lanes": 2}]
    lean, *others = (outcome(run_of(method, local=local, accelerator=device).fit(2)) for local in loops)
    for other in others:
        assert_same(other, lean)


@every_method
@pytest.mark.filterwarnings("ignore:Round . changed no weight")  # too few may be left for the median
def test_it_trains_beside_a_robust_rule_a_sampler_conditions_faults_and_other_rules(method):
    rules = [FedEMA(), FedDecorr(), ClientID(), *([FedU2Client()] if method == "fedu2" else [])]
    options = {"aggregator": Median(f=1), "sampler": Multinomial(), "rules": rules, "precision": "bf16-mixed"}
    callbacks = [Conditions(dropout=0.2), SignFlip(1)]
    result = run_of(method, sizes=[8] * 6, local={"loop": "graph"}, callbacks=callbacks, **options).fit(3)
    assert result.metrics["robust/selected_count"].max() >= 3
    assert all(tensor.isfinite().all() for tensor in result.model.state_dict().values())
    assert result.metrics["train/feddecorr_loss"].max() > 0


@every_method
def test_privacy_refuses_those_that_send_or_use_more_than_the_clipped_mean(method):
    privacy = {"sampler": Poisson(), "callbacks": [ClientDP(noise_multiplier=1.0)]}
    federation = run_of(method, local={"keep_statistics": True}, **privacy)
    if method in ("fedx", "ssd"):
        assert federation.fit(1).metrics["privacy/epsilon"][1] > 0
        return
    with pytest.raises(SetupError, match=r"(?i)(FedSC|Orchestra).*privacy|privacy.*FedU2"):
        federation.check(1)


@every_method
def test_a_stack_is_refused(method):
    with pytest.raises(SetupError, match="cannot be stacked"):
        run_of(method, local={"stack": 2}).fit(1)


@every_method
def test_a_commands_saved_encoder_comes_back_with_its_projector(method, tmp_path):
    small = "model.clusters=4 model.cluster_steps=2" if method == "orchestra" else ""
    result = build(f"{ENCODER} method={method} rounds=1 output={tmp_path} {small}".split()).fit()
    x, saved = torch.rand(3, 1, 8, 8), SavedEncoder(tmp_path / "model.safetensors", 1, projector=True)
    assert torch.equal(saved.encode(x), result.model.eval().encoder(x))
    assert torch.equal(load_model(tmp_path).encode(x), result.model.encode(x))


KEYS = "local.epochs local.batch_size local.lr local.weight_decay local.schedule local.clip_norm".split()
KEYS += ["augment.crop_min", "augment.brightness", "augment.saturation", "augment.blur"]
PUBLISHED = {
    "fedsc": [5, 512, 0.03, 5e-4, "cosine", 3.0, 0.2, 0.4, 0.4, 0.0],
    "fedx": [10, 64, 0.01, 1e-5, "constant", None, 0.08, 0.8, 0.8, 0.0],
    "orchestra": [10, 16, 0.003, 1e-4, "constant", None, 0.5, 0.4, 0.2, 0.5],
    "fedu2": [5, 128, 0.048, 1e-4, "constant", None, 0.2, 0.8, 0.8, 0.0],
    "ssd": [5, 128, 0.1, 1e-4, "constant", None, 0.08, 0.8, 0.8, 0.0],
}


@every_method
def test_it_has_its_published_recipe_unless_an_experiment_sets_the_budget(method):
    alone = flatten(load_settings({"method": method, "data": "cifar10"}))
    assert [alone.get(key) for key in KEYS] == PUBLISHED[method]
    own, byol = (
        load_settings({"method": name, "experiment": "cifar10_small"}) for name in (method, "fedbyol")
    )
    assert {**own["local"], "clip_norm": None} == byol["local"]
    assert all(own[key] == byol[key] for key in ("augment", "backbone", "rounds", "clients"))


@pytest.mark.parametrize(
    ("kind", "hidden", "out"),
    [
        (FedSC, 1024, 512),
        (FedX, 256, 256),
        (Orchestra, 512, 512),
        (SimCLRRotation, 2048, 512),
        (SSD, 2048, 512),
    ],
)
def test_a_wide_backbone_gets_the_published_head(kind, hidden, out):
    projector = kind(Backbone("mlp", channels=1, size=8, widths=[512])).encoder.projector
    assert [each.shape for each in projector.parameters() if each.ndim == 2] == [(hidden, 512), (out, hidden)]


@every_method
def test_a_run_that_crashed_within_a_round_continues_to_the_same_bits(method, tmp_path):
    run_of(method, clients_per_round=2, output=tmp_path / "straight").fit(3)
    with pytest.raises(CrashError):
        run_of(method, clients_per_round=2, output=tmp_path / "resumed", callbacks=[CrashAt(2)]).fit(3)
    run_of(method, clients_per_round=2, output=tmp_path / "resumed").fit(3)
    assert_same(stored(tmp_path / "resumed"), stored(tmp_path / "straight"))


@pytest.mark.slow
@every_method
def test_two_workers_give_the_bits_of_one(method):
    assert_same(*(outcome(run_of(method, workers=workers).fit(3)) for workers in (1, 2)))
