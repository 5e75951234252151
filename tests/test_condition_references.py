"""Conditions, FedBuff, privacy and compression, against what the original code gives."""

import pytest
import torch

from flight import Federation, LocalTraining
from flight.functional import dp_epsilon, dp_noise_multiplier, quantize
from flight.privacy import ClientDP
from flight.samplers import Poisson
from tests.references import cases
from tests.scripted import Cohorts, Watch, close, last, scripted, vector
from tests.test_method_references import Layers, built, examples


@cases("conditions", "trajectory")
@pytest.mark.parametrize("engine", [{"loop": "lightning"}, {"loop": "lean"}, {"stack": 3}], ids=str)
def test_a_run_follows_the_original_code(case, engine):
    watch, options = Watch(), {key: built(case[key]) for key in ("aggregator", "sampler") if key in case}
    if "cohorts" in case:
        options["sampler"] = Cohorts(case["cohorts"])
    result = Federation(
        Layers(case),
        [examples(client) for client in case["clients"]],
        local=LocalTraining(epochs=case["epochs"], batch_size=case["batch_size"], drop_last=False, **engine),
        callbacks=[watch, *map(built, case["callbacks"])],
        accelerator="cpu",
        progress=False,
        **options,
    ).fit(case["rounds"])
    for weights, expected in zip(watch.weights, case["weights"], strict=True):
        assert weights.keys() == expected.keys()
        for name, value in expected.items():
            close(weights[name], value)
    for key, values in case["metrics"].items():
        close(result.metrics[key][1:].tolist(), values, 1e-5)


@cases("conditions", "quantize")
def test_quantisation(case):
    for item in case["items"]:
        close(quantize(vector(item["tensor"]), item["bits"], vector(item["uniforms"])), item["decoded"])


@cases("conditions", "epsilon")
@pytest.mark.parametrize("accountant", ["rdp", "pld"])
def test_epsilon_and_its_inverse(case, accountant):
    for item in case["items"]:
        spent = dp_epsilon(item["noise_multiplier"], item["rate"], item["rounds"], item["delta"], accountant)
        assert spent == pytest.approx(item[accountant], rel=1e-4)
    (item,) = (item for item in case["calibration"] if item["accountant"] == accountant)
    facts = (item["rate"], item["rounds"], item["delta"], accountant)
    noise = dp_noise_multiplier(item["epsilon"], *facts)
    assert noise == pytest.approx(item["noise_multiplier"], rel=2e-3)
    assert dp_epsilon(noise, *facts) <= item["epsilon"] < dp_epsilon(noise / 1.001, *facts)


@cases("conditions", "noise")
def test_every_round_takes_a_step_of_the_same_noise_whatever_its_cohort(case):
    private = ClientDP(case["clip_norm"], case["noise_multiplier"], delta=case["delta"])
    watch, start = Watch(), torch.zeros(4000)
    options = {"sampler": Poisson(), "clients_per_round": case["clients_per_round"]}
    result = scripted(
        lambda *_: {}, case["clients"], start, case["rounds"], callbacks=[private, watch], **options
    )
    steps = torch.stack([start, *(weights.flat for weights in watch.weights)]).diff(dim=0)
    assert {0, 1, 2, 3} <= set(result.metrics["sampling/distinct"])
    assert steps.std(dim=1).tolist() == pytest.approx([case["step_std"]] * case["rounds"], rel=0.05)
    assert torch.corrcoef(steps).fill_diagonal_(0).abs().max() < 0.08
    assert last(result, "privacy/epsilon") == pytest.approx(case["epsilon"], rel=1e-4)
