"""A reader who follows a guide sees what it shows. `tests/reader.py` says how a page is followed."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from flight.client.training import Training
from tests.reader import blocks_of, follow, missing

DOCS = Path(__file__).parents[1] / "docs"
GUIDES = sorted(DOCS.glob("guides/*.md"))
LONG = {"gpu-and-cluster", "new-aggregator", "new-method", "own-images", "sweep"}
# What these show has the same shape however little the model learns, so each of their visits takes one step.
SHORTENED = {"first-experiment", "new-method", "own-module"}
SEQUELS = {"own-images": [DOCS / "sites.md"]}  # pages that go on in a guide's folder


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    """The reader's folder, from which Python imports. What was imported from it is forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def shorten_visits(monkeypatch):
    begin = Training.__init__

    def limited(self, model, visit, *args, **kwargs):
        visit.limit = 1
        begin(self, model, visit, *args, **kwargs)

    monkeypatch.setattr(Training, "__init__", limited)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=[pytest.mark.slow] * (page.stem in LONG))
        for page in [*GUIDES, DOCS / "adapters.md"]
    ],
)
def test_a_reader_sees_what_the_page_shows(page, monkeypatch):
    if page.stem in SHORTENED:
        shorten_visits(monkeypatch)
    steps = [step for each in [page, *SEQUELS.get(page.stem, [])] for step in follow(each, {})]
    outputs = [(block.text, printed) for block, printed in steps if block.language == "text"]
    assert outputs
    for shown, printed in outputs:
        assert missing(shown, printed) == [], printed


@pytest.mark.parametrize(
    ("shown", "absent"),
    [
        ("round 1/5  loss 0.51\n...\n| a | 7.0 (n=3) |", []),
        ("round ... 0.51", []),
        ("round 1/5  top1 0.51", ["round 1/5  top1 0.51"]),
        ("round 1/5", ["round 1/5"]),
        ("| a | 7.0 (n=3) |\nround 1/5  loss 0.51", ["round 1/5  loss 0.51"]),
        ("| a | 7.0 (n=3) |\n| a | 7.0 (n=3) |", ["| a | 7.0 (n=3) |"]),
    ],
)
def test_numbers_and_padding_may_differ_but_not_words_or_their_order(shown, absent):
    assert missing(shown, "round 1/5  loss -1.2e-05\nanother line\n| a    | 12.25 (n=3) |") == absent


@pytest.mark.parametrize("name", ["train.sh", "sweep.sh"])
def test_a_batch_script_requeues_its_job_only_after_the_warning_signal(name, tmp_path):
    blocks = blocks_of(DOCS / "guides" / "gpu-and-cluster.md")
    (script,) = [block.text for block in blocks if block.file == Path(name)]
    for command, body in {"srun": "exit $STATUS", "scontrol": "touch requeued"}.items():
        Path(command).write_text(f"#!/bin/sh\n{body}\n")
        Path(command).chmod(0o755)
    for status in (0, 1, 138):
        job = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "STATUS": str(status)}
        done = subprocess.run(["bash", "-c", script], env=job)
        assert (done.returncode, Path("requeued").exists()) == (status, status == 138)


def test_the_script_that_deals_photographs_gives_each_site_its_share():
    for split, count in {"train": 400, "test": 200}.items():
        for animal in ("bird", "cat", "deer", "dog"):
            (folder := Path("cifar10", split, animal)).mkdir(parents=True)
            for number in range(count):
                (folder / f"{number}.jpg").touch()
    (script,) = [block.text for block in blocks_of(DOCS / "sites.md") if "needs CIFAR-10" in block.lead]
    exec(script, {})
    for site, common in {"bern": "bird", "lima": "dog", "oslo": "deer", "pune": "cat"}.items():
        counts = [len(list(Path("animals", site).glob(f"{part}/*.jpg"))) for part in ("train/*", "test/*")]
        assert counts == [400, 200]
        assert len(list(Path("animals", site, "train", common).iterdir())) == 200
