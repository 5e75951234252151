"""What must hold for any combination of module, data, aggregator, sampler, rules and loop.

The cases are drawn from a fixed seed. FLIGHT_DRAWS=10 draws ten times as many.
`python -m tests.test_properties FOLDER` trains those in FOLDER/cases.json, as one rank of two.
"""

import json
import os
import subprocess
import sys
import tempfile
from argparse import Namespace
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.nn import functional as F
from torch.utils.data import Dataset, Subset
from torchvision.transforms import v2

from flight import ClientRule, Federation, LocalTraining, aggregators, faults, samplers
from flight.compression import Quantize, TopK
from flight.conditions import Conditions
from flight.data import Augment, ImageSet
from flight.evaluation import KNNMonitor
from flight.functional import knn_predict
from flight.models import BYOL, Backbone, MoCo, SimCLR, Supervised
from flight.privacy import ClientDP
from flight.rules import Ditto, FedBN, FedEMA, FedPer, FedRep, FedU, FineTune, Moon
from tests.methods import Counting, Tiring
from tests.server.test_same_bits import free_port
from tests.tiny import (
    CrashAt,
    CrashError,
    Net,
    assert_same,
    encoder_model,
    pictures,
    points,
    stored,
    untimed,
)

ROUNDS = 3
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Plain(Net):
    fastest_loop = "graph"


class Personal(Net):
    fastest_loop = "graph"
    private_modules = ("head",)


def classifier(augment):
    return Supervised(Backbone("cnn", channels=1, size=8, widths=[3, 4]), 3, augment=augment)


class OneByOne(Dataset):
    """Serves single items, and with `noise` draws from the global generator."""

    def __init__(self, data, noise):
        self.data, self.noise = data, noise

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        x, y = self.data[index]
        return x + self.noise * torch.rand_like(x), y


class Jitter(ClientRule):
    def on_batch(self, batch, visit):
        generator = visit.scratch.setdefault("jitter", visit.rng("jitter"))
        return [batch[0] * (1 - 0.1 * generator.random()), batch[1]]


MODULES = {
    "plain": lambda: Plain(momentum=0.5),
    "personal": lambda: Personal(),
    "normalised": lambda: Plain(norm=True, dropout=0.2),
    "counting": lambda: Counting(Namespace(lr=0.05)),
    "supervised": lambda: classifier(Augment(pad=1)),
    "torchvision": lambda: classifier(v2.RandomCrop(8, padding=1)),
    "byol": lambda: encoder_model(BYOL),
    "moco": lambda: encoder_model(MoCo, queue=10),
    "simclr": lambda: encoder_model(SimCLR),
}
ENCODERS = ("byol", "moco", "simclr")
ON_IMAGES = ("supervised", "torchvision", *ENCODERS)
WITH_BATCHNORM = ("normalised", "counting", *ON_IMAGES)
# These are safe for neither the graph loop nor a stack.
UNDECLARED = ("counting", "torchvision", "jitter", "tiring", "moon", "fedrep", "ditto")
DATA = {
    "whole": lambda data: data,
    "subset": lambda data: Subset(data, range(len(data) - 1, -1, -1)),
    "items": lambda data: OneByOne(data, 0.0),
    "noisy items": lambda data: OneByOne(data, 0.05),
}
MEANS = ("FedAvg", "FedAvgM", "FedAdam", "FedYogi", "FedAdagrad", "FedProx")
NEED_SGD = ("Scaffold", "FedNova")
AGGREGATORS = {
    **{name: getattr(aggregators, name) for name in (*MEANS, *NEED_SGD, "FedDyn", "Local", "Median")},
    "FedBuff": lambda: aggregators.FedBuff(buffer=2),
    "TrimmedMean": aggregators.TrimmedMean,
    "Krum": lambda: aggregators.Krum(f=0),
}
ROBUST = ("Median", "TrimmedMean", "Krum")
SAMPLERS = ("Uniform", "Poisson", "Multinomial", "ClusteredBySize", "ClusteredBySimilarity")
RULES = {
    "prox": lambda: aggregators.FedProxClient(0.1),
    "jitter": Jitter,
    "tiring": Tiring,
    "ema": FedEMA,
    "u": FedU,
    "moon": Moon,
    "fedbn": FedBN,
    "fedper": FedPer,
    "fedrep": lambda: FedRep(head_epochs=1),
    "ditto": Ditto,
    "finetune": FineTune,
}
CALLBACKS = {
    "dropout": lambda: Conditions(dropout=0.3, spread=1),
    "deadline": lambda: Conditions(step_seconds=0.5, spread=1, deadline=9),
    "partial": lambda: Conditions(step_seconds=0.5, spread=0.5, deadline=1.5, late="partial"),
    "topk": lambda: TopK(0.3),
    "quantize": lambda: Quantize(4),
    "privacy": lambda: ClientDP(clip_norm=0.05, noise_multiplier=1),
}


@dataclass(frozen=True)
class Case:
    module: str
    data: str
    sizes: list[int]
    aggregator: str
    sampler: str
    per_round: int
    rules: list[str]
    fault: str | None
    callbacks: list[str]
    budget: dict
    loop: dict
    seed: int

    @property
    def is_declared(self):
        return not {self.module, *self.rules} & {*UNDECLARED}

    def examples(self, size, seed):
        if self.module not in ON_IMAGES:
            return points(size, seed)
        images, labels = pictures(size, seed).tensors
        return ImageSet((images * 255).byte(), labels)

    def fit(self, output=None, rounds=ROUNDS, callbacks=()):
        torch.manual_seed(0)
        scored, watchers = {"test_data": self.examples(20, 99)}, []
        if self.module in ENCODERS:
            scored, watchers = {}, [KNNMonitor(self.examples(30, 98), self.examples(20, 99), k=3)]
        callbacks = [*(CALLBACKS[name]() for name in self.callbacks), *callbacks]
        return Federation(
            MODULES[self.module](),
            [DATA[self.data](self.examples(size, seed)) for seed, size in enumerate(self.sizes)],
            aggregator=AGGREGATORS[self.aggregator](),
            sampler=getattr(samplers, self.sampler)(),
            rules=[RULES[name]() for name in self.rules],
            callbacks=[*([getattr(faults, self.fault)()] if self.fault else []), *watchers, *callbacks],
            clients_per_round=self.per_round,
            local=LocalTraining(**self.budget, **self.loop),
            seed=self.seed,
            output=output,
            accelerator="cpu",
            progress=False,
            **scored,
        ).fit(rounds)


@st.composite
def cases(draw, modules=tuple(MODULES), servers=tuple(AGGREGATORS), rules=tuple(RULES), compresses=True):
    """Only combinations that flight accepts, so that a refusal is a failure too."""
    random = draw(
        st.randoms(use_true_random=True)
    )  # spreads a few cases more widely than separate draws would
    pick, module, aggregator = random.choice, random.choice(modules), random.choice(servers)
    sizes = [random.randint(4, 13) for _ in range(pick([3, 4, 5]))]
    aggregator = "FedAvg" if module == "counting" and aggregator in NEED_SGD else aggregator
    chosen = draw_rules(random, module, aggregator, rules)
    callbacks = draw_callbacks(random, aggregator, chosen, compresses)
    private = "privacy" in callbacks
    budget = {
        **pick([{"epochs": 1}, {"epochs": 2}, {"steps": 3}]),
        "batch_size": pick([3, 4, 8]),
        "drop_last": pick([False, True]),
        "accumulate": pick([1, 1, 2]),
        "clip_norm": pick([None, 0.5]),
        "keep_optimizer": pick([False, True]) and aggregator not in NEED_SGD,
        "keep_statistics": pick([False, False, True]) or private,
        "schedule": "constant" if module == "counting" else pick(["constant", "cosine", "linear"]),
        "schedule_rounds": ROUNDS,
    }
    case = Case(
        module=module,
        data=pick(list(DATA)),
        sizes=sizes,
        aggregator=aggregator,
        sampler="Poisson"
        if private
        else "Uniform"
        if aggregator in (*ROBUST, "FedBuff")
        else pick(SAMPLERS[:-1] if aggregator == "Local" else SAMPLERS),
        per_round=random.randint(3 if aggregator in ROBUST else 2, len(sizes)),
        rules=chosen,
        fault=None if aggregator == "Local" else pick([None, None, "SignFlip", None if private else "IPM"]),
        callbacks=callbacks,
        budget=budget,
        loop={},
        seed=random.randrange(100),
    )
    loops = [{"loop": "lean"}, {"loop": "lightning"}, {"loop": "auto"}]
    if case.is_declared:
        loops += [{"stack": 2}, {"stack": 3}]
    if can_replay(case):
        loops += [{"loop": "graph", "lanes": pick([1, 2, 3])}, {"loop": "graph", "stack": 2}]
    return replace(case, loop=pick(loops))


def draw_rules(random, module, aggregator, allowed):
    anywhere = ["jitter", "tiring"] if aggregator == "FedProx" else ["prox", "jitter", "tiring"]
    chosen = [name for name in anywhere if random.random() < 0.2]
    if aggregator != "Local" and module == "byol":
        chosen += random.choice([[], ["ema"], ["u"]])
    if aggregator != "Local" and module not in (*ENCODERS, "counting"):
        personal = ["fedper", "fedrep", "ditto", "finetune", *["fedbn"] * (module in WITH_BATCHNORM)]
        chosen += random.choice([[], ["moon"], [random.choice(personal)], [random.choice(personal)]])
    return [name for name in chosen if name in allowed]


def draw_callbacks(random, aggregator, rules, compresses):
    conditions = ["dropout"] if aggregator == "FedBuff" else ["dropout", "deadline"]
    conditions += ["partial"] * (aggregator != "FedBuff" and not {"fedrep", "ditto"} & {*rules})
    kinds = [conditions]
    kinds += [["topk", "quantize"]] * (compresses and aggregator not in ("Local", "FedDyn", "Scaffold"))
    kinds += [["privacy"]] * (aggregator in MEANS)
    return random.sample(
        chosen := [random.choice(kind) for kind in kinds if random.random() < 0.5], len(chosen)
    )


def can_replay(case):
    return case.is_declared and (case.data in ("whole", "subset") or case.budget["accumulate"] == 1)


def drawing(count):
    return settings(
        max_examples=count * int(os.environ.get("FLIGHT_DRAWS", 1)),
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


def ended(case):
    result = case.fit()
    return [result.client_model(n).state_dict() for n in range(len(case.sizes))], untimed(result._run.rows)


@drawing(12)
@given(cases(), st.integers(1, ROUNDS - 1), st.booleans())
def test_a_stopped_run_equals_a_straight_one(case, done, crashes):
    with tempfile.TemporaryDirectory() as name:
        straight, stopped = Path(name, "straight"), Path(name, "stopped")
        case.fit(straight)
        if crashes:
            crash = CrashAt(done + 1)
            crash.on_round_end = partial(crash.on_update, None)  # for a round that no update reaches
            with pytest.raises(CrashError):
                case.fit(stopped, callbacks=[crash])
        else:
            case.fit(stopped, done)
        case.fit(stopped)
        assert_same(stored(stopped), stored(straight))


def test_two_workers_equal_one(tmp_path):
    drawn = []

    @drawing(10)
    @given(cases())
    def collect(case):
        drawn.append(case)

    collect()
    (tmp_path / "cases.json").write_text(json.dumps(list(map(asdict, drawn))))
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1", "MASTER_PORT": str(free_port())}
    command = [sys.executable, "-W", "ignore", "-m", "tests.test_properties", str(tmp_path)]
    ranks = [
        subprocess.Popen(
            command, cwd=Path(__file__).parents[1], env={**os.environ, **step, "SLURM_PROCID": rank}
        )
        for rank in "01"
    ]
    try:
        for number, case in enumerate(drawn):
            case.fit(tmp_path / f"one-{number}")
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for number, case in enumerate(drawn):
        print(case)
        assert_same(stored(tmp_path / f"two-{number}"), stored(tmp_path / f"one-{number}"))


@drawing(14)
@given(cases(), st.integers(1, 3))
def test_the_loops_give_the_same_bits(case, lanes):
    lean = ended(replace(case, loop={"loop": "lean"}))
    assert_same(ended(replace(case, loop={"loop": "lightning"})), lean)
    if can_replay(case):
        assert_same(ended(replace(case, loop={"loop": "graph", "lanes": lanes})), lean)


@drawing(8)
@given(
    cases(
        ("plain", "personal"),
        ("FedAvg", "FedAvgM", "FedDyn", "FedProx", "Local", "Median", "FedBuff", *NEED_SGD),
        ("prox", "fedper", "finetune"),
        compresses=False,  # which would turn a difference in rounding into one of a whole entry
    )
)
def test_a_stack_without_random_layers_agrees_up_to_rounding(case):
    case = replace(
        case, data=case.data.removeprefix("noisy "), sampler=case.sampler.replace("Similarity", "Size")
    )
    (lean, rows), (stacked, stacked_rows) = (
        ended(replace(case, loop=loop)) for loop in ({"loop": "lean"}, {"stack": 3})
    )
    torch.testing.assert_close(stacked, lean, atol=1e-4, rtol=1e-4)
    assert [row.get("train/loss") for row in stacked_rows[1:]] == pytest.approx(
        [row.get("train/loss") for row in rows[1:]], 1e-4
    )


@torch.no_grad()
def scores(case, model):
    def whole(size, seed):
        return torch.utils.data.default_collate(list(map(case.examples(size, seed).__getitem__, range(size))))

    inputs, labels = whole(20, 99)
    if case.module in ENCODERS:
        bank, known = whole(30, 98)
        guessed = knn_predict(model.encode(inputs), model.encode(bank), known, 3, 0.1)
        return {"knn/top1": 5.0 * int((guessed == labels).sum())}
    logits = model(inputs)
    return {
        "test/top1": 5.0 * int((logits.argmax(1) == labels).sum()),
        "test/loss": F.cross_entropy(logits, labels).item(),
    }


@drawing(14)
@given(cases())
def test_each_model_handed_out_scores_what_was_logged(case):
    with tempfile.TemporaryDirectory() as name:
        trained = case.fit(name)
        for result in (trained, case.fit(name)):  # the second only reads the finished folder
            row, clients = result._run.rows[-1], range(len(case.sizes))
            models = {f"client/{client}/": result.client_model(client) for client in clients}
            for prefix, model in (models if result._run.plan.personal else {"": result.model}).items():
                for key, value in scores(case, model).items():
                    assert value == pytest.approx(row[prefix + key], rel=1e-5), prefix + key
                path = f"clients/{prefix.split('/')[1]}.safetensors" if prefix else "model.safetensors"
                saved, held = load_file(Path(name, path)), model.state_dict()
                assert saved
                assert_same(
                    *({key: side[key] for key in saved.keys() & held.keys()} for side in (saved, held))
                )


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for number, fields in enumerate(json.loads((folder / "cases.json").read_text())):
        Case(**fields).fit(folder / f"two-{number}")
