from itertools import permutations
from pathlib import Path

import pytest
import torch
import yaml
from scipy.stats import ks_2samp
from torchvision import transforms
from torchvision.transforms import InterpolationMode
from torchvision.transforms import functional as TF

from flight.data import Augment
from flight.data.augment import colour, geometry
from flight.errors import SetupError

OFF = {"crop_min": 1.0, "flip": 0.0, "jitter": 0.0, "greyscale": 0.0}
EVERYTHING = Augment(pad=2, rotation=10.0, blur=0.5)
PRESETS = [
    path
    for path in sorted((Path(__file__).parents[3] / "conf" / "augment").glob("*.yaml"))
    if path.stem != "auto"
]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def close(ours, theirs, tolerance=2e-5):
    torch.testing.assert_close(ours, torch.stack(list(theirs)), atol=tolerance, rtol=0)


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 20, 28), (3, 130, 140)])
def test_resized_crops_and_flips_equal_torchvision(shape):
    images = torch.rand(8, *shape)
    boxes, flipped = geometry.draw_boxes(images, 0.08, 4 / 3), torch.arange(8) % 2 == 0
    crops = [
        TF.resized_crop(image, *box, shape[1:])
        for image, box in zip(images, boxes.int().tolist(), strict=True)
    ]
    expected = [TF.hflip(crop) if flip else crop for crop, flip in zip(crops, flipped, strict=True)]
    close(geometry.resized_crop(images, boxes, flipped), expected, 5e-5)


def least_p_value(ours, theirs):
    """Of the hypotheses that a column has the same distribution in both."""
    columns = zip(torch.as_tensor(ours).T, torch.as_tensor(theirs).T, strict=True)
    return min(ks_2samp(a.numpy(), b.numpy(), method="asymp").pvalue for a, b in columns)


@pytest.mark.parametrize("shape", [(32, 32), (8, 64)])
def test_boxes_are_distributed_as_torchvisions(shape):
    image = torch.zeros(1, *shape)
    theirs = [transforms.RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(1500)]
    ours = geometry.draw_boxes(image.expand(20000, 1, *shape), 0.08, 4 / 3)
    assert least_p_value(ours, theirs) > 0.001


@pytest.mark.parametrize("channels", [1, 3])
def test_jitter_equals_torchvision_in_every_order(channels):
    order = torch.tensor(list(permutations(range(4))))
    images = torch.rand(24, channels, 8, 8)
    images[:, :, 0] = images[:, :1, 0]  # grey pixels have no hue
    images[:, :, 1] = images[:, :, 1].round()  # primaries lie on the seams of the colour wheel
    factors = torch.cat([0.2 + 1.6 * torch.rand(24, 3), torch.rand(24, 1) - 0.5], dim=1)
    operations = (TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation, TF.adjust_hue)
    expected = []
    for image, values, steps in zip(images, factors.tolist(), order.tolist(), strict=True):
        for step in steps:
            image = operations[step](image, values[step])
        expected.append(image)
    close(colour.jitter(images.clone(), factors, order), expected)


def test_greyscale_rotation_shift_and_blur_equal_torchvision():
    images, values = torch.rand(3, 3, 24, 32), [0.3, 1.0, 2.0]
    close(Augment(**{**OFF, "greyscale": 1.0})(images), TF.rgb_to_grayscale(images, 3))
    pairs = list(zip(images, values, strict=True))
    close(geometry.blur(images, torch.tensor(values)), (TF.gaussian_blur(x, 3, v) for x, v in pairs))
    close(
        geometry.rotate(images, 40 * torch.tensor(values)),
        (TF.rotate(x, 40 * v, InterpolationMode.BILINEAR) for x, v in pairs),
    )
    offsets = [[0, 8], [4, 4], [7, 1]]
    close(
        geometry.shift(images, torch.tensor(offsets), 4),
        (TF.crop(TF.pad(x, 4), *offset, 24, 32) for x, offset in zip(images, offsets, strict=True)),
    )


def test_whole_views_are_distributed_as_torchvisions():
    ramp = torch.linspace(0, 1, 16)
    image = torch.stack([ramp.expand(16, 16), ramp[:, None].expand(16, 16) / 2, torch.full((16, 16), 0.2)])
    recipe = transforms.Compose(
        [
            transforms.RandomResizedCrop(16),
            transforms.RandomHorizontalFlip(),
            transforms.RandomApply([transforms.ColorJitter(0.8, 0.8, 0.8, 0.2)], 0.8),
            transforms.RandomGrayscale(0.2),
        ]
    )

    def traits(views):
        tilt = (views[..., 0] - views[..., -1]).mean(dim=(1, 2))
        colourful = views.std(dim=1).mean(dim=(1, 2))
        return torch.column_stack([views.mean(dim=(2, 3)), tilt, colourful]).round(decimals=3)

    theirs = torch.stack([recipe(image) for _ in range(600)])
    ours = Augment()(image.expand(4000, -1, -1, -1))
    assert least_p_value(traits(ours), traits(theirs)) > 0.001


@pytest.mark.parametrize(
    "step",
    [{"flip": 0.3}, {"jitter": 0.3}, {"greyscale": 0.3}, {"blur": 0.3}, {"pad": 4, "pad_probability": 0.3}],
)
def test_each_image_meets_a_step_with_its_probability(step):
    images = torch.rand(1, 3, 6, 6).expand(4000, -1, -1, -1)
    changed = (Augment(**{**OFF, **step})(images) != images).flatten(1).any(dim=1)
    assert changed.float().mean().item() == pytest.approx(0.3, abs=0.03)


def test_views_follow_the_seed_and_leave_the_input_alone():
    images = torch.rand(16, 3, 16, 16)
    before, views = images.clone(), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        views.append(EVERYTHING(images))
    assert torch.equal(images, before)
    assert torch.equal(views[0], views[1])
    assert not torch.equal(views[0], views[2])


def test_autocast_and_memory_format_change_nothing():
    images = torch.rand(8, 3, 16, 16)
    torch.manual_seed(1)
    plain = EVERYTHING(images)
    torch.manual_seed(1)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(EVERYTHING(images.contiguous(memory_format=torch.channels_last)), plain)


def test_the_accelerator_path_gives_the_same_views(monkeypatch):
    images = torch.rand(32, 3, 16, 16)
    torch.manual_seed(1)
    on_cpu = EVERYTHING(images)
    monkeypatch.setattr(colour, "is_readable", lambda tensor: False)
    torch.manual_seed(1)
    close(EVERYTHING(images), on_cpu, 1e-6)


@pytest.mark.parametrize("side", [32, 224])
def test_no_value_is_read_back_from_the_device(side):
    # A meta tensor has no values, so whatever would wait for a GPU raises here.
    assert EVERYTHING(torch.empty(4, 3, side, side, device="meta")).is_meta


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_is_never_waited_for():
    images = torch.rand(64, 3, 32, 32, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        views = EVERYTHING(images)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert 0 <= views.min() < views.max() <= 1


@pytest.mark.parametrize("preset", PRESETS, ids=lambda path: path.stem)
def test_presets_build_and_only_none_changes_nothing(preset):
    settings = yaml.safe_load(preset.read_text())
    assert settings.pop("name") == preset.stem
    images = torch.rand(16, 1, 8, 8)
    assert torch.equal(Augment(**settings)(images), images) == (preset.stem == "none")
    assert (Augment(**settings) == Augment()) == (preset.stem == "standard")


@pytest.mark.parametrize("bad", [{"crop_min": 0}, {"flip": 2}, {"hue": 0.6}, {"pad": 1.5}, {"blur": True}])
def test_bad_settings_are_named(bad):
    with pytest.raises(SetupError, match=f"augment.{next(iter(bad))}"):
        Augment(**bad)


def test_bytes_are_refused():
    with pytest.raises(SetupError, match="floats"):
        Augment()(torch.zeros(2, 3, 8, 8, dtype=torch.uint8))
