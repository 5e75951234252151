"""Tiny runs of the five methods."""

from flight import ClientRule
from flight.aggregators import FedU2
from flight.models import SSD, FedSC, FedX, Orchestra, SimCLRRotation
from tests.tiny import encoder_model, federation, images

SIZES = (12, 20, 9)
CLUSTERS = {"clusters": 4, "local_clusters": 3, "memory": 10, "cluster_steps": 4}
METHODS = ("fedsc", "fedx", "orchestra", "fedu2", "ssd")


def model_of(method, **options):
    if method == "ssd":
        return encoder_model(lambda backbone, out, **given: SSD(backbone, **given), **options)
    kind = {"fedsc": FedSC, "fedx": FedX, "orchestra": Orchestra, "fedu2": SimCLRRotation}[method]
    return encoder_model(kind, **{**(CLUSTERS if kind is Orchestra else {}), **options})


def run_of(method, model=None, sizes=SIZES, make=images, local=None, **options):
    if method == "fedu2":
        options.setdefault("aggregator", FedU2(server_lr=0.1))
    local = {"steps": 2, **(local or {})}
    return federation(model or model_of(method), sizes, make, local, **options)


class Look(ClientRule):
    """Keeps, by (round, client), what `look(model, visit)` gives when training is over."""

    def __init__(self, look):
        self.look, self.seen = look, {}

    def on_send(self, model, visit):
        self.seen[visit.round, visit.client] = self.look(model, visit)
