import argparse
import subprocess
import sys

import pytest

from flight import SetupError
from flight.cli import compare
from tests.made_up_runs import write_run, write_seeds


def call(*arguments):
    parser = argparse.ArgumentParser()
    compare.add_arguments(parser)
    return compare.run(parser.parse_args(map(str, arguments)))


def test_the_table_goes_to_stdout_and_its_notes_to_stderr(tmp_path, capsys):
    write_seeds(tmp_path, "a", [50, 54], linear=70)
    write_run(tmp_path / "b", [10], {"rounds": 2}, seed=2, status="failed")
    assert call(tmp_path, "--format", "csv", "--metric", "linear/top1", "--rename", "byol=BYOL") == 0
    printed = capsys.readouterr()
    assert printed.out.splitlines()[1:] == [
        '"BYOL, replace, fedavg",eval/linear/top1,70.00,0.00,2,seed 2 failed'
    ]
    assert "seed 2 is left out" in printed.err


@pytest.mark.parametrize(("name", "start"), [("curves.png", b"\x89PNG"), ("curves.pdf", b"%PDF")])
def test_curves_are_written_in_the_format_of_their_name(tmp_path, name, start):
    write_seeds(tmp_path, "a", [50, 54], {"update.name": "$a_$"})
    call(tmp_path, "--plot", tmp_path / name)
    content = (tmp_path / name).read_bytes()
    assert content.startswith(start)
    assert b"Type3" not in content


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--metric", "knn/top"], "Did you mean knn/top1"),
        (["--columns", "partiton"], "Did you mean partition"),
        (["--plot", "curves.docx"], "ends in .png"),
        (["--where", "seed"], "NAME=VALUE"),
        (["--last", "2", "--round", "1"], "Give one of them"),
    ],
)
def test_mistakes_are_refused(tmp_path, arguments, message):
    write_seeds(tmp_path, "a", [50])
    with pytest.raises(SetupError, match=message):
        call(tmp_path, *arguments)


def test_it_runs_without_importing_torch(tmp_path):
    write_seeds(tmp_path, "a", [50, 54])
    command = [sys.executable, "-X", "importtime", "-m", "flight", "compare", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "52.00 ± 2.83 (n=2)" in done.stdout
    assert not {"torch", "wandb"} & {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_a_group_that_is_off_is_called_none(tmp_path, capsys):
    write_seeds(tmp_path, "a", [50])
    write_seeds(tmp_path, "b", [40], {"privacy.name": "gaussian"})
    assert call(tmp_path, "--where", "privacy=none") == 0
    assert "40.00" not in capsys.readouterr().out
    assert call(tmp_path) == 0
    assert "none" in capsys.readouterr().out
