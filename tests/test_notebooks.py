import json
import threading
from pathlib import Path

import pytest

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


def test_notebooks_are_kept_without_outputs():
    cells = [cell for path in NOTEBOOKS for cell in json.loads(path.read_bytes())["cells"]]
    assert cells
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_from_an_empty_folder_and_draws(path, tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(path, as_version=4)
    nbclient.NotebookClient(notebook, timeout=900, resources={"metadata": {"path": tmp_path}}).execute()
    nbformat.write(notebook, tmp_path / path.name)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)


@pytest.fixture(scope="module")
def cell(tmp_path_factory):
    """Runs code in a real kernel, and returns the messages that a notebook would show.

    It presses the stop button as soon as `stop_when()` is true.
    """
    from jupyter_client.manager import start_new_kernel

    kernel, client = start_new_kernel(startup_timeout=600, cwd=tmp_path_factory.mktemp("notebook"))

    def run(code, stop_when=lambda: False):
        messages, ended = [], threading.Event()

        def watch():
            while not ended.wait(0.1):
                if stop_when():
                    kernel.interrupt_kernel()
                    return

        threading.Thread(target=watch).start()
        try:
            client.execute_interactive(code, output_hook=messages.append, stop_on_error=False, timeout=600)
        finally:
            ended.set()
        return [each["content"] for each in messages if each["msg_type"] not in ("status", "execute_input")]

    yield run
    client.stop_channels()
    kernel.shutdown_kernel(now=True)


@pytest.mark.slow
@pytest.mark.parametrize("loop", ["lean", "lightning"])
def test_the_stop_button_shows_one_line_and_the_run_continues(cell, loop, tmp_path):
    words = f"model=supervised backbone=mlp clients=2 rounds=9999 local.loop={loop} wandb.mode=disabled"
    assert (
        cell(f"import sys, flight; experiment = flight.build({[*words.split(), f'output={tmp_path}']})") == []
    )
    metrics = tmp_path / "metrics.jsonl"

    def stored():
        return metrics.read_text().count("\n") - 1 if metrics.exists() else 0

    *before, error = cell("experiment.fit()", stop_when=lambda: stored() >= 2)
    assert error["traceback"] == [
        "Interrupted: Stopped by SIGINT. The partial result is `sys.last_value.result`. "
        "Call `fit` again, without `overwrite`, to continue."
    ]
    assert "Traceback" not in str(before)

    rounds = stored()
    (summary,) = cell("sys.last_value.result")
    assert summary["data"]["text/plain"].startswith(f"Result: interrupted after {rounds} of 9999 rounds")
    assert f"Continuing after round {rounds}." in str(cell("experiment.fit()", lambda: stored() > rounds))
