import pytest

from flight import SetupError
from flight.analysis import read_runs
from flight.cli import main
from tests.made_up_runs import write_run


def two_runs(root, key, **summary):
    for lr, scores in ((0.1, [9, 4, 1, 2]), (0.2, [9, 8, 7, 6])):
        write_run(root / str(lr), scores, {"local.lr": lr}, key=key, **summary)
    return read_runs(root)


@pytest.mark.parametrize(
    ("key", "summary", "modes"),
    [
        ("val/rmse", {}, None),
        ("val/acc", {"directions": {"val/acc": -1}}, None),
        ("val/x", {}, {"val/x": "min"}),
    ],
)
def test_best_target_and_bold_agree_on_what_is_better(tmp_path, key, summary, modes):
    table = two_runs(tmp_path, key, **summary).table(key, best=key, target=6.5, modes=modes)
    assert table.frame()["mean"].tolist() == [1, 1, 2, 6, 3, 6]
    assert "**1.00**" in table.markdown(bold=True)
    assert "**6.00**" not in table.markdown(bold=True)


@pytest.mark.filterwarnings("always")
def test_an_unknown_direction_is_never_guessed(tmp_path, capsys):
    two_runs(tmp_path, "val/x")
    for option, status in (("--best=val/x", 2), ("--target=5", 2), ("--bold", 0)):
        command = ["compare", str(tmp_path), "--metric=val/x", option]
        assert main(command) == status
        said = capsys.readouterr()
        assert "--mode val/x=min" in said.err
        assert "**" not in said.out
        assert main([*command, "--mode", "val/x=min"]) == 0
    assert main([*command, "--mode", "val/x=low"]) == 2


def test_runs_that_contradict_each_other_need_a_mode(tmp_path):
    for seed, sign in enumerate((1, -1)):
        write_run(tmp_path / str(seed), [1, 2], seed=seed, key="val/x", directions={"val/x": sign})
    with pytest.raises(SetupError, match="--mode"):
        read_runs(tmp_path).table("val/x", best="val/x")
