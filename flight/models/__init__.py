"""LightningModules for images. All but FedX and Orchestra also train under a plain Trainer."""

from flight.errors.types import type_exports
from flight.models.backbones import Backbone
from flight.models.barlow_twins import BarlowTwins
from flight.models.byol import BYOL
from flight.models.fedsc import FedSC
from flight.models.fedx import FedX
from flight.models.moco import MoCo
from flight.models.multitask import MultiTask
from flight.models.optimizer import Optimizer
from flight.models.orchestra import Orchestra
from flight.models.rotation import SimCLRRotation
from flight.models.simclr import SimCLR
from flight.models.simsiam import SimSiam
from flight.models.spectral import Spectral
from flight.models.ssd import SSD
from flight.models.supervised import Supervised
from flight.models.vicreg import VICReg

__all__ = [
    "BYOL",
    "SSD",
    "Backbone",
    "BarlowTwins",
    "FedSC",
    "FedX",
    "MoCo",
    "MultiTask",
    "Optimizer",
    "Orchestra",
    "SimCLR",
    "SimCLRRotation",
    "SimSiam",
    "Spectral",
    "Supervised",
    "VICReg",
]
type_exports(globals())
