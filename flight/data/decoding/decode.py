"""One image file, whatever its form, as upright 8-bit pixels."""

import io
import sys
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from flight.data.decoding.forms import Form, fitted

MAX_PIXELS = 150_000_000
# The content decides the format, not the name. Formats that run other programs, such as EPS, are left out.
_FORMATS = (
    "JPEG",
    "PNG",
    "TIFF",
    "WEBP",
    "BMP",
    "DIB",
    "GIF",
    "PPM",
    "AVIF",
    "JPEG2000",
    "QOI",
    "PCX",
    "TGA",
)
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_OTHER_BYTE = {";16B": ";16L", ";16L": ";16B", ";16N": ";16B" if sys.byteorder == "little" else ";16L"}


class Span(NamedTuple):
    """The values in an image of more than 8 bits, and those that were taken for black and white."""

    least: float
    most: float
    black: float
    white: float

    def scaled(self, values: np.ndarray) -> np.ndarray:
        """The values as floats from 0 to 255."""
        scaled = (values.astype(np.float32) - self.black) * (255 / (self.white - self.black))
        return scaled.clip(0, 255, out=scaled)


class Decoded(NamedTuple):
    pixels: bytes
    original_size: tuple[int, int]
    span: Span | None
    has_more_frames: bool


def known_formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def decode(file: BinaryIO, form: Form, formats: list[str]) -> Decoded:
    """Decode the first frame to its last byte. A broken file raises whatever Pillow raises."""
    image: Image.Image = Image.open(file, formats=formats)
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    more_frames = image.format != "MPO" and getattr(image, "is_animated", False)
    low_bytes = _low_bytes(image, file, formats)
    image.load()
    turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    span = None
    if low_bytes is not None or image.mode[0] in "IF":
        image, span = _eight_bits(image, low_bytes, form)
    image = opaque(image, form.background)
    if turn is not None:
        image = image.transpose(turn)
    return Decoded(fitted(image, form), image.size, span, more_frames)


def _low_bytes(image: Image.Image, file: BinaryIO, formats: list[str]) -> np.ndarray | None:
    """Pillow keeps only the high byte of 16-bit colour. Told the other byte order, it keeps the low one."""
    if image.format not in ("PNG", "TIFF") or image.mode not in ("RGB", "RGBA"):
        return None
    tags = getattr(image, "tag_v2", {})
    if tags.get(ExifTags.Base.PlanarConfiguration) == 2 and 16 in tags.get(ExifTags.Base.BitsPerSample, ()):
        raise ValueError("16-bit colour in separate planes is not supported; save it interleaved")
    arguments = image.tile[0].args  # type: ignore[attr-defined]
    packing = arguments if isinstance(arguments, str) else arguments[0]
    if packing[-4:] not in _OTHER_BYTE:
        return None
    # Grey with alpha has no other byte order, but its four bytes can be read as four bands.
    other = "RGBA" if packing == "LA;16B" else packing[:-4] + _OTHER_BYTE[packing[-4:]]
    again = Image.open(file, formats=formats)
    again.tile = [
        tile._replace(args=(other, *tile.args[1:]) if isinstance(tile.args, tuple) else other)
        for tile in again.tile
    ]
    return np.asarray(again)[..., [1, 1, 1] if packing == "LA;16B" else [0, 1, 2]]


def _eight_bits(image: Image.Image, low_bytes: np.ndarray | None, form: Form) -> tuple[Image.Image, Span]:
    values = np.asarray(image)
    if low_bytes is not None:
        values = values[..., :3].astype(np.uint16) << 8 | low_bytes
    white = 1.0 if image.mode == "F" else 65535.0
    span = Span(
        float(values.min()),
        float(values.max()),
        form.pixel_min or 0.0,
        white if form.pixel_max is None else form.pixel_max,
    )
    if not np.isfinite(span).all():
        raise ValueError("it holds NaN or infinite values")
    scaled = span.scaled(values)
    if getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0:
        scaled = 255 - scaled  # zero is white here, which Pillow heeds only up to 8 bits
    result = Image.fromarray(scaled.round(out=scaled).astype(np.uint8))
    if image.mode == "RGBA":
        result.putalpha(image.getchannel("A"))
    elif "transparency" in image.info:
        shown = np.atleast_3d(values != image.info["transparency"]).any(axis=2)
        result.putalpha(Image.fromarray(shown))
    return result, span


def opaque(image: Image.Image, background: str) -> Image.Image:
    """The image in mode L or RGB."""
    if image.has_transparency_data:
        under = Image.new("RGB", image.size, background)
        image = image.convert("RGBA")
        under.paste(image, mask=image)
        return under
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms

        # Inks have no colour of their own: the profile says what they look like.
        inks = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if inks.profile.xcolor_space == "CMYK":
            screen = ImageCms.createProfile("sRGB")
            return ImageCms.buildTransform(inks, screen, "CMYK", "RGB").apply(image)
    return image if image.mode in ("L", "RGB") else image.convert("RGB")
