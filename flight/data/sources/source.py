"""A decoded source of images, before any hold-out or limit."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from flight.data.images import ImageSet


@dataclass
class Source:
    """`tested` marks the images of the source's own test split. `sites`, `groups`, `files` and `hashes`
    (of the decoded pixels) have an entry for each image too, where the source has them."""

    images: ImageSet
    tested: np.ndarray
    classes: list[str]
    sites: list[str | None] | None = None
    groups: list[str | None] | None = None
    files: list[str] | None = None
    hashes: np.ndarray | None = None
    report: list[str] = field(default_factory=list)
    record: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.hashes is not None:
            self.images._pixels.know_keys(self.hashes)

    def fingerprint(self) -> str:
        """A hash of what training can see. File names and formats play no part."""
        facts = [self.images.fingerprint(), self.classes, self.sites]
        described = json.dumps(facts if self.groups is None else [*facts, self.groups])
        return hashlib.sha256(described.encode() + self.tested.tobytes()).hexdigest()
