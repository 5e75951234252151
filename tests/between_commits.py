"""Trains every method here and at another commit, and compares all that the runs leave with torch.equal.

Each stateful method is also stopped halfway by that commit and continued here. One whose settings that commit
refuses is new, and need only finish here. Run it as `make same-bits REF=...`.
"""

import io
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.methods import METHODS, STATEFUL, write_text_inputs
from tests.tiny import differences, rows_of, stored

ROOT = Path(__file__).parents[1]


def check_out(commit, folder):
    """That commit's product beside today's list of methods."""
    archive = subprocess.check_output(["git", "archive", commit, "flight", "conf"], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    (folder / "tests").mkdir()
    for name in ("methods.py", "tiny_text.py"):
        shutil.copy(ROOT / "tests" / name, folder / "tests")
    return folder


def train(code, place, *words):
    """Returns the names of the methods whose settings were refused."""
    settings = {"PYTHONPATH": str(code), "FLIGHT_CACHE": str(place / f"cache-{code.name}")}
    environment = {**os.environ, **settings, "WANDB_ERROR_REPORTING": "false", "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "tests.methods", *words]
    done = subprocess.run(command, cwd=place, env=environment, capture_output=True, text=True)
    refused = set(re.findall(r"^(\w+) failed: .*exit status is 2\.", done.stderr, re.MULTILINE))
    cause = ""
    for line in done.stderr.splitlines() if done.returncode else ():
        if line.startswith("Error"):
            cause = line
        elif " failed: " in line:
            if code == ROOT or line.split()[0] not in refused:
                print(f"{words[0]}: {line} {cause}")
            cause = ""
    return refused


def compare(ours, theirs, older):
    """What differs between two finished runs, apart from metrics that the run `older` never logged."""
    try:
        runs, known = [stored(ours), stored(theirs)], {key for row in rows_of(older) for key in row}
    except (AssertionError, AttributeError, FileNotFoundError):
        return ["one of the runs did not finish"]
    for run in runs:
        run["rows"] = [{key: value for key, value in row.items() if key in known} for row in run["rows"]]
    return list(differences(*runs))


def main(commit, names):
    stateful = [name for name in names if name in STATEFUL]
    with tempfile.TemporaryDirectory(prefix="flight-same-bits-") as folder:
        place = Path(folder)
        old = check_out(commit, place / "code")
        write_text_inputs(place)

        def stop_there_and_continue_here():
            unknown = train(old, place, "continued", *stateful, "--half")
            if known := [name for name in stateful if name not in unknown]:
                train(ROOT, place, "continued", *known)

        with ThreadPoolExecutor(2) as pool:
            tasks = [pool.submit(train, old, place, "there", *names)]
            tasks.append(pool.submit(train, ROOT, place, "here", *names))
            tasks += [pool.submit(stop_there_and_continue_here)] if stateful else []
            new, *_ = [task.result() for task in tasks]
        found = {}
        for name in names:
            here = place / "here" / name
            there = here if name in new else place / "there" / name
            found[name] = compare(here, there, there)
            if name in stateful and name not in new:
                found[f"{name}, continued"] = compare(place / "continued" / name, here, there)
    for name, lines in found.items():
        more = f" (and {len(lines) - 1} more)" if len(lines) > 1 else ""
        verdict = f"DIFFERS: {lines[0]}{more}" if lines else "new" if name in new else "same"
        print(f"{name:36} {verdict}")
    differing = sum(map(bool, found.values()))
    print(f"{differing} of {len(found)} runs differ from {commit}.")
    return int(differing > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:] or list(METHODS)))
