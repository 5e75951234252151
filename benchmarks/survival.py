"""Kills a real run with SIGKILL at random moments, and runs it as two torchrun nodes. All must end alike.

python benchmarks/survival.py [--kills 50] [NAME...]

Each attempt is a process forked from this one, so that the kills fall on flight's own work and not on the
import of torch. Half of them fall within 30 ms of the start of a save. Linux or macOS only.
"""

import argparse
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", WANDB_ERROR_REPORTING="false", GLOO_SOCKET_IFNAME="lo")

import torch._dynamo  # noqa: F401 (an optimiser would import it in every attempt)
import wandb  # noqa: F401

import flight.experiment.assembly  # noqa: F401
from flight.cli import main
from flight.core.codec import encode
from flight.runfolder.checkpoint import Checkpoints
from flight.tracking import offline

METHODS = {
    "fedema": "update=fedema aggregator=feddyn sampler=clustered_similarity",
    "private": "update=fedema local.keep_statistics=true conditions=dropout compression=topk privacy=gaussian "
    "privacy.clip_norm=0.01",
    "fedbuff": "model=supervised aggregator=fedbuff aggregator.buffer=2 conditions=stragglers compression=quantize",
    "scaffold": "model=supervised aggregator=scaffold local.momentum=0.9 personal=ditto conditions=dropout",
    "fednova": "model=supervised aggregator=fednova personal=fedper conditions=stragglers conditions.deadline=2 "
    "conditions.late=partial local.stack=2",
    "fedyogi": "model=supervised aggregator=fedyogi rules=[moon] personal=finetune sampler=poisson",
    "fedadagrad": "model=supervised aggregator=fedadagrad personal=fedrep personal.head_epochs=1",
    "fedbn": "model=supervised personal=fedbn privacy=gaussian privacy.clip_norm=0.01 compression=quantize",
}
SETTINGS = [
    "partition=dirichlet",
    "partition.alpha=1",
    "clients=8",
    "clients_per_round=3",
    "data.limit=400",
    "data.test_limit=100",
    "local.steps=2",
    "local.batch_size=16",
    "evaluate_every=5",
    "accelerator=cpu",
    "cache_mb=2",
    "progress=false",
]


def rows(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def outcome(folder):
    """Weights, server and client state, and metrics without their timings."""
    last = Checkpoints(folder / "checkpoints").newest()
    state = [encode(last.weights), encode(last.callbacks), last.clients]
    untimed = [
        {key: value for key, value in row.items() if not key.startswith("time/")} for row in rows(folder)
    ]
    return state, untimed


def attempt(words):
    if not (child := os.fork()):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        os.dup2(1, 2)
        os._exit(main(["train", *words]))
    return child


def wait_for_write(path, child):
    """Until the file is written, or the child has ended."""

    def stamp():
        return path.stat().st_mtime_ns if path.exists() else None

    before = stamp()
    while stamp() == before and not os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        time.sleep(0.001)


def killed_run(words, folder, kills, seconds_a_round):
    chance, words, landed = random.Random(0), [*words, f"output={folder}"], 0
    for _ in range(kills):
        child = attempt(words)
        wait_for_write(folder / "metrics.jsonl", child)  # a run rewrites it as it begins
        phase = chance.choice(["starting", "training", "saving", "saving"])
        if phase != "starting":
            wait_for_write(folder / "metrics.jsonl", child)  # a new row, whose checkpoint follows at once
        time.sleep(chance.uniform(0, 0.03 if phase == "saving" else 2 * seconds_a_round))
        os.kill(child, signal.SIGKILL)
        landed += os.waitpid(child, 0)[1] == signal.SIGKILL
    reached = (folder / "metrics.jsonl").read_text().count("\n") - 1
    assert os.waitpid(attempt(words), 0)[1] == 0
    return landed, reached


def two_nodes(words, folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    train = ["-m", "flight", "train", *words, f"output={folder}"]
    nodes = [subprocess.Popen([*launch, f"--node-rank={rank}", *train]) for rank in (0, 1)]
    assert [node.wait() for node in nodes] == [0, 0]


def survives(method, kills):
    words = [*SETTINGS, *METHODS[method].split(), f"rounds={kills + 25}"]
    with tempfile.TemporaryDirectory() as name:
        straight, killed, launched = (Path(name) / part for part in ("straight", "killed", "launched"))
        assert os.waitpid(attempt([*words, "wandb.mode=disabled", f"output={straight}"]), 0)[1] == 0
        pace = sum(row["time/round"] for row in rows(straight)[1:]) / (len(rows(straight)) - 1)
        landed, reached = killed_run([*words, "wandb.mode=offline"], killed, kills, pace)
        sent = sorted(row["round"] for row in offline.history(killed / "wandb"))
        two_nodes([*words, "wandb.mode=disabled"], launched)
        verdicts = {
            f"{landed} kills landed, over rounds 0 to {reached}": landed == kills,
            "The killed run has the same bits": outcome(killed) == outcome(straight),
            "W&B has each round once": sent == list(range(len(rows(straight)))),
            "Two torchrun nodes give the same bits": outcome(launched) == outcome(straight),
        }
    for claim, holds in verdicts.items():
        print(f"{method}: {claim}: {'yes' if holds else 'NO'}", flush=True)
    return all(verdicts.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(METHODS)}; by default all")
    args = parser.parse_args()
    if unknown := set(args.names) - METHODS.keys():
        parser.error(f"Unknown: {', '.join(unknown)}.")
    failed = [name for name in args.names or METHODS if not survives(name, args.kills)]
    sys.exit(bool(failed))
