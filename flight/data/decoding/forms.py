"""Bringing one image, in whatever form, to 8-bit pixels of the configured size."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageColor

from flight.errors import SetupError, check_choice, check_count, check_range

MAX_SIZE = 4096


@dataclass(frozen=True)
class Form:
    """What every image is turned into. `size` None leaves the choice to the source."""

    size: int | None = None
    channels: int | None = None
    fit: str = "crop"
    background: str = "white"
    pixel_min: float | None = None
    pixel_max: float | None = None

    def __post_init__(self) -> None:
        if self.size is not None:
            check_count("data.size", self.size)
            check_range("data.size", self.size, 1, MAX_SIZE)
        if self.channels is not None and (type(self.channels) is not int or self.channels not in (1, 3)):
            raise SetupError(f"data.channels={self.channels!r}: use 1 for grey or 3 for colour.")
        check_choice("data.fit", self.fit, ("crop", "pad", "stretch"))
        try:
            ImageColor.getrgb(self.background)
        except (ValueError, TypeError, AttributeError):
            raise SetupError(
                f"data.background={self.background!r}: use a colour such as white, black or '#808080'."
            ) from None
        for name, value in (("data.pixel_min", self.pixel_min), ("data.pixel_max", self.pixel_max)):
            if value is not None:
                check_range(name, value, -3e38, 3e38)
        if self.pixel_min is not None and self.pixel_max is None:
            raise SetupError("data.pixel_min needs data.pixel_max, the value that is white.")
        if self.pixel_max is not None and self.pixel_max <= (self.pixel_min or 0):
            raise SetupError(
                f"data.pixel_max={self.pixel_max}: use more than {self.pixel_min or 0}, which is black."
            )


def fitted(image: Image.Image, form: Form) -> bytes:
    """The bytes (channels, size, size) of an upright image of mode L or RGB."""
    assert form.size is not None
    size, (width, height) = form.size, image.size
    if form.fit == "pad" and width != height:
        scale = size / max(width, height)
        inner = _resized(image, max(1, round(width * scale)), max(1, round(height * scale)))
        image = Image.new("RGB", (size, size), form.background)
        image.paste(inner, ((size - inner.width) // 2, (size - inner.height) // 2))
    elif (width, height) != (size, size):
        if form.fit == "crop":
            side = min(width, height)
            left, top = (width - side) // 2, (height - side) // 2
            image = image.crop((left, top, left + side, top + side))
        image = _resized(image, size, size)
    if form.channels == 1:
        return image.convert("L").tobytes()
    if image.mode == "L":
        return image.tobytes() * 3
    return np.frombuffer(image.tobytes(), np.uint8).reshape(-1, 3).T.tobytes()


def _resized(image: Image.Image, width: int, height: int) -> Image.Image:
    return image.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=3.0)
