"""The block of pixels that every subset of a data set shares."""

import hashlib
import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flight.errors import SetupError

# Several workers may share one GPU, and each still needs room for its model.
DEVICE_SHARE = 0.2
UNMEASURED_DEVICE_BYTES = 2**29
BLOCK_BYTES = 2**22
UNKNOWN = 0  # in place of a key


def key_of(content: Any) -> int:
    """The first 64 bits of the SHA-256 of some bytes. Runs store such keys, so this never changes."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "big")


class Pixels:
    """A uint8 tensor (images, channels, height, width), with its hash and its copies on devices."""

    def __init__(self, tensor: Tensor, digest: str | None = None, path: Path | None = None) -> None:
        self.tensor = tensor
        self.path = path
        self._digest = digest
        self._keys: np.ndarray | None = None
        self._copies: dict[torch.device, Tensor] = {}

    @classmethod
    def mapped(cls, path: Path, shape: tuple[int, ...], digest: str) -> "Pixels":
        """Map a file of raw pixels, which is then read only as far as it is used."""
        if not path.is_file() or path.stat().st_size != math.prod(shape):
            raise SetupError(
                f"The image cache {path} is missing or incomplete. Start again to rebuild it. "
                "With several machines, set data.cache to a folder that all of them see."
            )
        if shape[0] == 0:
            return cls(torch.empty(shape, dtype=torch.uint8), digest)
        # A copy-on-write map would please torch, but Linux refuses one that is larger than memory.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            return cls(torch.from_numpy(np.memmap(path, np.uint8, "r", shape=shape)), digest, path)

    def digest(self) -> str:
        """SHA-256 of the raw pixels."""
        if self._digest is None:
            self._digest = hashlib.sha256(self.tensor.numpy().reshape(-1).data).hexdigest()
        return self._digest

    def keys(self, rows: np.ndarray) -> np.ndarray:
        """The `key_of` each of these images, which is read only once."""
        if self._keys is None:
            self._keys = np.full(len(self.tensor), UNKNOWN, np.uint64)
        images = self.tensor.numpy()
        for row in rows[self._keys[rows] == UNKNOWN].tolist():
            self._keys[row] = key_of(np.ascontiguousarray(images[row]))
        return self._keys[rows]

    def know_keys(self, hashes: np.ndarray) -> None:
        """Take every image's key, in hexadecimal, from whoever decoded them."""
        self._keys = np.array([int(text, 16) for text in hashes.tolist()], np.uint64)

    def on(self, device: torch.device) -> Tensor:
        """The pixels on `device` if they fit there comfortably, else where they are."""
        if device.type == "cpu":
            return self.tensor
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        if device not in self._copies:
            fits = self.tensor.numel() <= _room(device)
            self._copies[device] = self.tensor.to(device) if fits else self.tensor
        return self._copies[device]

    def __reduce__(self) -> tuple[Any, ...]:
        if self.path is None:
            return Pixels, (self.tensor, self._digest)
        return Pixels.mapped, (self.path, tuple(self.tensor.shape), self._digest)


def _room(device: torch.device) -> float:
    if device.type == "cuda":
        return DEVICE_SHARE * torch.cuda.mem_get_info(device)[0]
    return UNMEASURED_DEVICE_BYTES
