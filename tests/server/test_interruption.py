"""What a `Result` prints, and what an interrupt leaves."""

import signal
import sys

import pytest

from flight import Callback, Interrupted, RunError
from flight.aggregators import FedDyn, Local
from flight.rules import FedPer
from tests.tiny import Net, assert_same, federation, points, untimed


class Interrupt(Callback):
    """Presses Ctrl-C in one hook of one round."""

    def __init__(self, hook, number):
        self.moment = hook, number

    def press(self, hook, number):
        if (hook, number) == self.moment:
            signal.raise_signal(signal.SIGINT)

    def on_update(self, update, round):
        self.press("on_update", round.number)

    def on_evaluate(self, round):
        self.press("on_evaluate", round.number)

    def on_row(self, row, run):
        self.press("on_row", row["round"])


def interrupted(hook, number, rounds=5, **options):
    with pytest.raises(Interrupted) as caught:
        federation(callbacks=[Interrupt(hook, number)], test_data=points(30, 9), **options).fit(rounds)
    return caught.value.result


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize(("hook", "completed"), [("on_update", 2), ("on_evaluate", 2), ("on_row", 3)])
def test_the_partial_result_is_that_of_a_run_with_the_completed_rounds(hook, completed, stored, tmp_path):
    partial = interrupted(hook, 3, aggregator=FedDyn(0.1), output=tmp_path if stored else None)
    whole = federation(aggregator=FedDyn(0.1), test_data=points(30, 9)).fit(completed)
    assert_same(partial.model.state_dict(), whole.model.state_dict())
    assert_same(partial.client_model(1).state_dict(), whole.client_model(1).state_dict())
    scores = ["round", "test/loss", "test/top1"]
    assert partial.metrics[scores].equals(whole.metrics[scores])
    assert repr(partial).startswith(f"Result: interrupted after {completed} of 5 rounds")


def test_an_interrupt_before_any_round_leaves_the_untrained_model():
    partial = interrupted("on_evaluate", 0)
    assert partial.metrics.empty
    assert_same(partial.model.state_dict(), Net().state_dict())
    assert "after 0 of 5 rounds" in repr(partial)


@pytest.mark.parametrize("options", [{"rules": [FedPer()]}, {"aggregator": Local()}])
def test_clients_own_models_come_from_the_folder_and_not_from_half_a_round(options, tmp_path):
    partial = interrupted("on_update", 3, output=tmp_path, **options)
    assert partial.model is None
    with pytest.raises(RunError, match=r"fit\(rounds=2\)"):
        partial.client_model(0)
    read, whole = (
        federation(test_data=points(30, 9), output=folder, **options).fit(2) for folder in (tmp_path, None)
    )
    assert_same(read.client_model(0).state_dict(), whole.client_model(0).state_dict())
    assert_same(untimed(read._run.rows), untimed(whole._run.rows))


@pytest.fixture
def cell(tmp_path, monkeypatch, capsys):
    """Runs code as a notebook does, and gives its outcome and all that it showed."""
    kind = pytest.importorskip("IPython.core.interactiveshell").InteractiveShell
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # which a shell replaces
    monkeypatch.setattr(kind, "init_virtualenv", lambda self: None)
    shell = kind.instance(user_ns={"federation": federation, "Interrupt": Interrupt, "points": points})

    def run(code):
        outcome = shell.run_cell(code)
        return outcome, "".join(capsys.readouterr())

    yield run
    shell.cleanup()
    kind.clear_instance()


def test_a_notebook_shows_an_interrupt_as_one_line_and_a_result_as_its_summary(cell):
    outcome, shown = cell("federation(callbacks=[Interrupt('on_update', 2)], test_data=points(9, 9)).fit(4)")
    assert isinstance(outcome.error_in_exec, Interrupted)
    assert shown.splitlines() == [
        "Interrupted: Stopped by SIGINT. The partial result is `sys.last_value.result`."
    ]
    later, shown = cell("import sys; sys.last_value.result")
    assert later.result is outcome.error_in_exec.result
    assert "Result: interrupted after 1 of 4 rounds, with 3 clients" in shown


def test_a_result_prints_its_rounds_its_last_scores_and_its_folder(tmp_path):
    result = federation(test_data=points(30, 9), output=tmp_path).fit(2)
    heading, scores, folder = repr(result).splitlines()
    last = result.metrics.iloc[-1]
    assert heading == "Result: finished after 2 rounds, with 3 clients"
    assert scores.startswith(
        f"  round 2: train/loss {last['train/loss']:.4f}  test/top1 {last['test/top1']:.2f}"
    )
    assert folder == f"  folder: {tmp_path}"


def test_the_summary_says_of_which_round_a_score_is():
    _, scored, last, _ = repr(interrupted("on_update", 4, evaluate_every=2)).splitlines()
    assert (scored.split(":")[0], "test/top1" in scored) == ("  round 2", True)
    assert (last.split(":")[0], "test/top1" in last) == ("  round 3", False)


def test_the_summary_shows_a_modules_own_scores():
    class Scored(Net):
        def test_step(self, batch, batch_idx):
            self.log("dice", 0.625)

    assert "test/dice 0.625" in repr(federation(Scored(), test_data=points(8, 9)).fit(1))
