import zlib

import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def tree(tmp_path):
    """Write 8 px images of noise, each its own, at the given paths under a new folder."""

    def write(*files, under="images"):
        root = tmp_path / under
        root.mkdir(exist_ok=True)
        for file in files:
            (root / file).parent.mkdir(parents=True, exist_ok=True)
            generator = np.random.default_rng(zlib.crc32(f"{under}/{file}".encode()))
            Image.fromarray(generator.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(root / file, "PNG")
        return root

    return write


@pytest.fixture
def pixels():
    """The bytes (images, height, width, channels) that a set serves."""

    def read(images):
        batch = np.stack([images[index][0].numpy() for index in range(len(images))])
        return np.rint(255 * batch).astype(np.uint8).transpose(0, 2, 3, 1)

    return read
