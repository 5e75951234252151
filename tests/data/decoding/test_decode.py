import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from flight.data import load_images
from flight.data.sources.scan import SUPPORTED
from flight.errors import SetupError

NOISE = np.random.default_rng(0).integers(256, size=(12, 12, 3), dtype=np.uint8)
RAMP = np.arange(256).reshape(16, 16)


@pytest.fixture
def load(tmp_path):
    return lambda **settings: load_images("folder", root=tmp_path, **settings)


@pytest.fixture
def read(load, pixels):
    return lambda **settings: pixels(load(**settings).train)


def png(width, height, depth, colour, rows):
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row for row in rows)),
        b"IEND",
    )
    framed = (
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def deep_png(values):
    """Pillow cannot write 16-bit colour."""
    height, width, bands = values.shape
    return png(width, height, 16, {2: 4, 3: 2, 4: 6}[bands], [row.astype(">u2").tobytes() for row in values])


def deep_tiff(values, order, packed=False, planar=False):
    height, width, _ = values.shape
    strips = [
        part.astype(f"{order}u2").tobytes() for part in (values.transpose(2, 0, 1) if planar else [values])
    ]
    strips = [zlib.compress(strip) for strip in strips] if packed else strips
    lengths = [len(strip) for strip in strips]
    starts = np.cumsum([256, *lengths[:-1]]).tolist()
    tags = {
        256: width,
        257: height,
        258: 16,
        259: 8 if packed else 1,
        262: 2,
        273: 200 if planar else 256,
        277: 3,
    }
    tags |= {278: height, 279: 212 if planar else lengths[0], 284: 1 + planar}
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, len(tags))
    for tag, value in tags.items():
        head += struct.pack(f"{order}HHII", tag, 4, len(strips) if tag in (273, 279) else 1, value)
    tables = struct.pack(f"{order}{2 * len(strips)}I", *starts, *lengths)
    return (head.ljust(200, b"\0") + tables).ljust(256, b"\0") + b"".join(strips)


@pytest.mark.parametrize("settings", [{}, {"size": 7}, {"size": 20, "channels": 1}])
def test_every_lossless_form_gives_the_same_bits(tmp_path, read, settings):
    image = Image.fromarray(NOISE)
    for name in ("a.png", "b.bmp", "c.tif", "d.ppm", "e.tga", "f.gif"):
        image.save(tmp_path / name)
    image.save(tmp_path / "g.webp", lossless=True)
    image.save(tmp_path / "h.tiff", compression="tiff_lzw")
    image.convert("RGBA").save(tmp_path / "i.png")
    image.convert("CMYK").save(tmp_path / "j.tif")
    image.quantize(256).save(tmp_path / "k.png")
    (tmp_path / "l.png").write_bytes(deep_png(NOISE.astype(int) * 257))
    images = read(**settings)
    assert len(images) == 12
    assert (images == images[0]).all()
    assert settings or np.array_equal(images[0], NOISE)


@pytest.mark.parametrize("settings", [{}, {"size": 7}, {"channels": 1}])
def test_every_form_of_grey_gives_the_same_bits(tmp_path, read, settings):
    grey = NOISE[..., 0]
    for mode in ("L", "LA", "P", "RGB"):
        Image.fromarray(grey).convert(mode).save(tmp_path / f"{mode}.png")
    for name in ("deep.png", "deep.tif", "deep.pgm"):
        Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / name)
    Image.fromarray((grey.astype(np.uint16) * 257).astype(">u2")).save(tmp_path / "big-endian.tif")
    Image.fromarray(grey / np.float32(255)).save(tmp_path / "float.tif")
    Image.fromarray((~grey).astype(np.uint16) * 257).save(tmp_path / "zero is white.tif", tiffinfo={262: 0})
    images = read(**settings)
    assert (images == images[0]).all()
    assert "size" in settings or (images == grey[..., None]).all()


def test_a_change_of_extension_keeps_the_order(tmp_path, load):
    Image.fromarray(NOISE).save(tmp_path / "a.png")
    Image.fromarray(~NOISE).save(tmp_path / "a.copy.png")
    before = load().fingerprint
    (tmp_path / "a.png").unlink()
    Image.fromarray(NOISE).save(tmp_path / "a.bmp")
    assert load().fingerprint == before


def test_transparency_lies_over_the_background(tmp_path, read):
    Image.new("RGBA", (4, 4), (255, 0, 0, 51)).save(tmp_path / "a.png")
    Image.new("LA", (4, 4), (0, 0)).save(tmp_path / "b.png")
    Image.new("P", (4, 4), "green").save(tmp_path / "c.png", transparency=0)
    Image.new("I;16", (4, 4), 30000).save(tmp_path / "d.png", transparency=30000)
    assert read()[:, 0, 0].tolist() == [[255, 204, 204]] + [[255, 255, 255]] * 3
    assert read(background="blue")[:, 0, 0].tolist() == [[51, 0, 204]] + [[0, 0, 255]] * 3


def test_a_cmyk_jpeg_and_a_bitmap_keep_their_colours(tmp_path, read):
    Image.new("CMYK", (8, 8), (0, 255, 255, 0)).save(tmp_path / "a.jpg")
    Image.new("1", (8, 8), 1).save(tmp_path / "b.png")
    assert read()[:, 0, 0].tolist() == [[255, 0, 0], [255, 255, 255]]


def test_twelve_bits_in_sixteen_stay_a_gradient(tmp_path, load, read):
    values = np.rint(RAMP * 4095 / 255).astype(np.uint16)
    colour, opaque = np.dstack([values] * 3), np.full_like(values, 65535)
    Image.fromarray(values).save(tmp_path / "grey.png")
    for name, bands in {"rgb": [colour], "rgba": [colour, opaque], "la": [values, opaque]}.items():
        (tmp_path / f"{name}.png").write_bytes(deep_png(np.dstack(bands)))
    for number, form in enumerate([("<",), (">",), ("<", True), (">", True)]):
        (tmp_path / f"{number}.tif").write_bytes(deep_tiff(colour, *form))
    assert any("Set data.pixel_max" in line for line in load().report)
    assert (read(pixel_max=4095) == RAMP[..., None]).all()


@pytest.mark.parametrize("packed", [False, True])
def test_sixteen_bit_colour_in_separate_planes_is_refused(tmp_path, load, packed):
    (tmp_path / "a.tif").write_bytes(deep_tiff(NOISE.astype(int) * 16, "<", packed, planar=True))
    with pytest.raises(SetupError, match="separate planes"):
        load(pixel_max=4095)


def test_a_range_that_would_blank_the_images_must_be_stated(tmp_path, load, read):
    Image.fromarray(RAMP.astype(np.float32) - 100).save(tmp_path / "a.tif")
    with pytest.raises(SetupError, match=r"from -100 to 155.*data.pixel_max"):
        load()
    assert (read(pixel_min=-100, pixel_max=155) == RAMP[..., None]).all()
    assert any("clipped" in line for line in load(pixel_max=100).report)
    Image.fromarray(RAMP.astype(np.uint16)).save(tmp_path / "a.tif")
    with pytest.raises(SetupError, match="would be black"):
        load()
    Image.new("F", (4, 4), float("nan")).save(tmp_path / "a.tif")
    with pytest.raises(SetupError, match="NaN"):
        load()


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_photos_are_turned_upright_before_cropping(tmp_path, read, suffix):
    expected = []
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        Image.fromarray(NOISE[:7]).save(tmp_path / f"{orientation}.{suffix}", exif=exif)
        with (tmp_path / f"{orientation}.{suffix}").open("rb") as file:
            upright = np.asarray(ImageOps.exif_transpose(Image.open(file)))
        assert upright.shape[:2] == ((7, 12) if orientation < 5 else (12, 7))
        expected.append(upright[:, 2:9] if orientation < 5 else upright[2:9])
    assert np.array_equal(read(size=7), expected)


@pytest.mark.parametrize("size", [None, 96, 224])
def test_mixed_sizes_reach_one_size(tmp_path, read, size):
    for number, sides in enumerate([(20, 20), (3000, 40), (1, 500), (1200, 900)]):
        Image.new("RGB", sides, (10, 200, 30)).save(tmp_path / f"{number}.bmp")
    images = read(size=size)
    assert images.shape == (4, size or 64, size or 64, 3)
    assert (images == (10, 200, 30)).all()


def test_a_panorama_is_cropped_padded_or_stretched(tmp_path, read):
    Image.fromarray(np.tile(np.repeat(np.uint8([0, 100, 200]), 60), (60, 1))).save(tmp_path / "a.png")
    assert (read(size=9) == 100).all()
    assert read(size=9, fit="stretch")[0, 0, 1::3, 0].tolist() == [0, 100, 200]
    assert read(size=9, fit="pad")[0, 1::3, 1, 0].tolist() == [255, 0, 255]


def test_further_frames_are_reported(tmp_path, load, read):
    Image.fromarray(NOISE).save(tmp_path / "a.tif", save_all=True, append_images=[Image.fromarray(~NOISE)])
    assert np.array_equal(read()[0], NOISE)
    assert any("several frames" in line for line in load().report)


@pytest.mark.parametrize("side", [12_500, 100_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, load, side):
    (tmp_path / "a.png").write_bytes(png(side, side, 8, 0, []))
    with pytest.raises(SetupError, match="limit of 150,000,000 pixels"):
        load()


def test_a_file_cut_short_is_found_in_every_format(tmp_path, load):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(48, 48, 3), dtype=np.uint8))
    suffixes = sorted(SUPPORTED & Image.registered_extensions().keys())
    for suffix in suffixes:
        image.save(path := tmp_path / f"whole{suffix}")
        for share in (0.5, 0.9):
            (tmp_path / f"cut {share}{suffix}").write_bytes(
                path.read_bytes()[: int(share * path.stat().st_size)]
            )
    image.save(tmp_path / "progressive.jpg", progressive=True)
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "progressive.jpg").read_bytes()[:1500])
    skipped = {entry["file"] for entry in load(skip_unreadable=True).record["skipped"]}
    assert skipped == {path.name for path in tmp_path.glob("cut*")}


def test_a_cut_file_is_found_even_if_pillow_was_told_to_be_lenient(tmp_path, load, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    Image.effect_noise((64, 64), 60).save(tmp_path / "a.jpg")
    (tmp_path / "a.jpg").write_bytes((tmp_path / "a.jpg").read_bytes()[:1000])
    with pytest.raises(SetupError, match="truncated"):
        load()
    assert ImageFile.LOAD_TRUNCATED_IMAGES
