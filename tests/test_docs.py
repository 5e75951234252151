"""The manual and the examples work as they are written."""

import os
import re
import runpy
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml

from flight.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_python_manual_runs():
    namespace, rows = {}, []
    *sound, faulty = blocks(ROOT / "docs" / "extending.md", "python")
    for block in sound:
        exec(block, namespace)
        rows.append(namespace.pop("result").metrics.iloc[-1])
    assert all(row["train/loss"] > 0 for row in rows)
    assert rows[-1]["update/longest"] > 0
    with pytest.warns(UserWarning, match=r"Fading\.visits changes during the run"):
        exec(faulty, namespace)


def test_the_page_for_lightning_users_runs():
    (block,) = blocks(ROOT / "docs" / "lightning.md", "python")
    exec(block, namespace := {})
    assert namespace["result"].metrics["train/lr"][1:].is_monotonic_decreasing


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []


@pytest.mark.slow
def test_every_training_command_has_valid_settings(monkeypatch):
    monkeypatch.chdir(ROOT)
    text = "\n".join(block for page in PAGES for block in blocks(page, "(?:sh|bash)")).replace("\\\n", " ")
    commands = [shlex.split(line, comments=True) for line in re.findall(r"^flight (train .*)", text, re.M)]
    assert len(commands) > 10
    for words in commands:
        assert main([*words, "--show", *(["--cell", "0"] if "-m" in words else [])]) == 0, words


@pytest.mark.slow
def test_the_example_script_ends_with_a_table(capsys):
    runpy.run_path(str(ROOT / "examples" / "experiment.py"), run_name="__main__")
    rows = [line for line in capsys.readouterr().out.splitlines() if "±" in line and line.startswith("|")]
    assert len(rows) == 2


@pytest.mark.parametrize("script", ["slurm_one_node.sh", "slurm_many_nodes.sh", "slurm_array.sh"])
def test_slurm_scripts_give_valid_settings_and_requeue_only_on_the_warning_signal(script, tmp_path):
    for name, body in (("srun", 'printf "%s\\n" "$@" > words; exit $STATUS'), ("scontrol", "touch requeued")):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "1", "SLURM_ARRAY_TASK_ID": "17"}
    for status in (0, 1, 138):
        done = subprocess.run(["bash", ROOT / "examples" / script], env={**job, "STATUS": str(status)})
        assert (done.returncode, (tmp_path / "requeued").exists()) == (status, status == 138)
    words = (tmp_path / "words").read_text().split()
    assert main([*words[words.index("flight") + 1 :], "--show"]) == 0


def test_the_sweep_file_gives_valid_settings():
    sweep = yaml.safe_load((ROOT / "examples" / "wandb_sweep.yaml").read_text())
    drawn = [f"{key}={options['values'][0]}" for key, options in sweep["parameters"].items()]
    assert main([*sweep["command"][1:-1], *drawn, "--show"]) == 0
