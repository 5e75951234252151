"""One model of a stored run: which file holds it, its backbone, and the form of its images."""

import json
import os
import warnings
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from flight.config.catalogue import Catalogue
from flight.core import seeding
from flight.core.lineage import Lineage, remember
from flight.core.outline import content_hash
from flight.data.checks import listed
from flight.data.decoding.forms import Form
from flight.errors import SetupError
from flight.evaluation.encoders import SavedEncoder, rebuild, stored_target
from flight.experiment.evaluation.data import read_partition
from flight.experiment.evaluation.plan import choose_round
from flight.experiment.evaluation.seen import trained_keys
from flight.experiment.parts import own_architecture
from flight.models.pretrained import state_hash
from flight.runfolder import layout
from flight.runfolder.reading import find_runs, read_run
from flight.runfolder.record import Record
from flight.runfolder.seen import read_shape
from flight.runfolder.weights import read_metadata

Place = str | os.PathLike[str]


class StoredRun:
    """A run's folder at its end, or at a saved `round`, which holds encoders alone.

    Attributes:
        files: The global weights under None, if there are any, then those of each client that has its own.
    """

    def __init__(
        self,
        folder: Place,
        round: int | None = None,
        config_dirs: Sequence[Place] = (),
        backbone: nn.Module | None = None,
    ) -> None:
        Catalogue(config_dirs).make_importable()
        (self.folder, *others), _ = find_runs(folder)
        if others:
            raise SetupError(f"{folder} holds {1 + len(others)} runs. Name one, such as {self.folder}.")
        self.record, self._backbone = read_run(self.folder), backbone
        self.round = choose_round(self.record, round)
        self.final = self.record.finished and self.round == self.record.round
        saved = (self.folder, None if self.final else self.round, None)
        self.files = layout.encoder_files(*saved) | layout.client_files(*saved)

    @cached_property
    def partition(self) -> dict[str, Any]:
        return read_partition(self.folder)

    def section(self, name: str) -> dict[str, Any]:
        found = self.record.config.get(name)
        return found if isinstance(found, dict) else {}

    def client(self, asked: int | str | None) -> int | None:
        """The key in `files` of a client that is given by its site's name or by its id."""
        ids = [number for number in self.files if number is not None]
        if asked is None and None in self.files:
            return None
        if not ids:
            raise SetupError(f"{self.folder} has one global model. Leave out --client.")
        names = self.record.client_names or self.partition.get("clients", [])
        known: dict[Any, int] = {key: number for number in ids for key in (number, str(number))}
        known |= {name: number for number, name in enumerate(names)}  # a site may be called 7
        if asked not in known:
            sites = f", or one of {listed(names)}" if names and names != list(map(str, ids)) else ""
            raise SetupError(
                f"{self.folder} has a model for each client. Give --client, from 0 to {ids[-1]}{sites}."
            )
        return known[asked]

    def encoder(self, client: int | None) -> SavedEncoder:
        return saved_encoder(self.record, self.files[client], self.round, backbone=self._backbone)

    def backbone(self, client: int | None) -> Any:
        """In evaluation mode, ready to be trained further, and aware of the images that it has seen."""
        encoder = self.encoder(client)
        for doubt in encoder.doubts:
            warnings.warn(f"{self.folder}: {doubt}", stacklevel=3)
        backbone = encoder.backbone
        for name in encoder.trained:
            backbone.get_parameter(name).requires_grad_(True)
        vars(backbone)["weights_hash"] = content_hash(
            state_hash(backbone.state_dict()), backbone.architecture
        )
        remember(backbone, self.lineage(backbone.architecture))
        return backbone

    def common_backbone(self) -> Any:
        """The global backbone, or the one that all clients have under their private heads."""
        if None not in self.files and len({self.encoder(client).fingerprint() for client in self.files}) > 1:
            raise SetupError(
                f"Each client of {self.folder} has a backbone of its own. Choose one in Python, as in "
                "flight.load_backbone(RUN, client=0)."
            )
        return self.backbone(next(iter(self.files)))

    def lineage(self, architecture: dict[str, Any]) -> Lineage:
        shape = tuple(architecture[key] for key in ("channels", "size", "size"))
        return Lineage(str(self.folder), self._trained_on, shape)

    @cached_property
    def _trained_on(self) -> bytes:
        return trained_keys(self.record, self.partition).tobytes()

    def form(self, architecture: dict[str, Any]) -> Form:
        """What the run made of each image file."""
        given = {key: value for key, value in self.section("data").items() if key in asdict(Form())}
        return Form(**given | {key: architecture[key] for key in ("size", "channels")})


def saved_encoder(
    run: Record, path: Path, round: int, projector: bool = False, backbone: nn.Module | None = None
) -> SavedEncoder:
    """The encoder in one of a run's files. `backbone` is built like the run's, and stays as it is."""
    described = json.loads(read_metadata(path).get("architecture", "{}"))
    section = run.config.get("backbone")
    if backbone is not None:
        backbone = deepcopy(backbone).cpu()
        vars(backbone)["architecture"] = {
            "name": type(backbone).__name__,
            **_form(run, described),
            "_target_": None,
        }
    elif not described and not run.from_python and isinstance(section, dict) and "_target_" in section:
        stored_target(section["_target_"])  # a file of version 0.2.0 does not describe a user's backbone
        with seeding.seeded(0):
            backbone = rebuild(own_architecture(section, **_form(run, {})))
    return SavedEncoder(path, round, projector=projector, backbone=backbone)


def _form(run: Record, architecture: dict[str, Any]) -> dict[str, int]:
    if {"channels", "size"} <= architecture.keys():
        return {key: architecture[key] for key in ("channels", "size")}
    folder = Path(run.location)
    partition = read_partition(folder)
    source = next(iter(partition.get("sources", {}).values()), partition)
    shape = source.get("data", {}).get("shape") or read_shape(folder)
    if not shape or len(shape) != 3 or shape[1] != shape[2]:
        raise SetupError(
            f"{folder} does not record that it trained on square images, or of which size. "
            "Load its weights into your own module with flight.tracking.load_weights."
        )
    return {"channels": shape[0], "size": shape[1]}
