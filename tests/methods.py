"""Every stateful method at a tiny size. As a program, this runs them all in the folder given."""

import sys
from functools import partial
from pathlib import Path

from flight.config.build import build_clients, build_federation
from flight.config.compose import load_settings
from flight.config.overrides import parse

SMALL = "data.limit=120 data.test_limit=40 data.size=8 backbone.widths=[4,6] local.batch_size=8 rounds=6 "
SMALL += "local.steps=2 local.loop=lean wandb.mode=disabled progress=false accelerator=cpu evaluate_every=2 "
ENCODER = SMALL + "clients=4 clients_per_round=3 model.hidden=8 model.out=4 "
CLASSIFIER = SMALL + "model=supervised clients=8 partition=dirichlet partition.alpha=1 partition.min_size=4 "
ATC = "experiment=atc_digits data.limit=240 backbone.widths=[4,6] local.steps=2 local.batch_size=8 rounds=6 "
ATC += "clients_per_round=3 wandb.mode=disabled progress=false accelerator=cpu evaluate_every=6 "
METHODS = {
    "fedema": ENCODER + "update=fedema",
    "fedema_global": ENCODER
    + "update=fedema update.divergence=global update.selective=false local.loop=lightning",
    "moco": ENCODER + "model=moco model.queue=20",
    "standalone": ENCODER + "aggregator=local local.optimizer=adam local.keep_optimizer=true",
    "feddyn": CLASSIFIER + "aggregator=feddyn clients_per_round=3 partition.holdout=0.2",
    "fedadam": CLASSIFIER + "aggregator=fedadam clients_per_round=3",
    "similarity": CLASSIFIER + "sampler=clustered_similarity clients_per_round=3",
    "bulyan": CLASSIFIER + "aggregator=bulyan aggregator.f=1 byzantine=gaussian",
    "atc_stopped_in_assign": ATC + "aggregator.assign_rounds=4",
    "atc_stopped_in_contrast": ATC + "aggregator.assign_rounds=1",
}


def builder(name):
    """A function from a run folder to a new Federation."""
    settings = load_settings(parse(METHODS[name].split()))
    return partial(build_federation, settings, build_clients(settings))


if __name__ == "__main__":
    for name in METHODS:
        builder(name)(Path(sys.argv[1], name)).fit(6)
