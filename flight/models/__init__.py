"""LightningModules for images. Each also trains under a plain Trainer."""

from flight.errors.types import type_exports
from flight.models.backbones import Backbone
from flight.models.byol import BYOL
from flight.models.moco import MoCo
from flight.models.multitask import MultiTask
from flight.models.optimizer import Optimizer
from flight.models.simclr import SimCLR
from flight.models.simsiam import SimSiam
from flight.models.supervised import Supervised

__all__ = ["BYOL", "Backbone", "MoCo", "MultiTask", "Optimizer", "SimCLR", "SimSiam", "Supervised"]
type_exports(globals())
