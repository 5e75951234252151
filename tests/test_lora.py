import pytest
import torch
from safetensors.torch import load_file

from flight.tracking import load_weights
from tests.tiny import assert_same, copied

pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

from examples import lora  # noqa: E402


def test_the_example_sends_only_the_adapters_and_ends_with_the_weights_of_the_default(tmp_path):
    torch.manual_seed(1)
    config = transformers.Dinov2Config(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=56
    )
    transformers.Dinov2Model(config).save_pretrained(base := tmp_path / "base")
    with pytest.warns(UserWarning, match="send_frozen=False"):
        whole = lora.main(base, rounds=2, steps=2, send_frozen=True)
    lora.main(base, rounds=1, steps=2, output=tmp_path / "run")
    result = lora.main(base, rounds=2, steps=2, output=tmp_path / "run")

    adapters, classifier = 4 * (4 * (16 + 16) + 2 * (16 + 64)), 10 * (2 * 16 + 1)
    assert list(result.metrics["bytes/up"][1:]) == [5 * 4 * (adapters + classifier)] * 2
    assert_same(copied(result.model), copied(whole.model))
    assert list(result.metrics["test/loss"]) == list(whole.metrics["test/loss"])
    assert all(value.any() for name, value in result.model.named_parameters() if "lora_B" in name)
    load_weights(fresh := lora.Lora(base, classes=10), tmp_path / "run" / "model.safetensors")
    assert_same(copied(fresh), copied(whole.model))
    result.model.network.save_pretrained(tmp_path / "adapter")
    saved = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    assert sum(value.numel() for value in saved.values()) == adapters + classifier
