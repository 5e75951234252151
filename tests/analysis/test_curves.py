import math

import pytest

from flight import SetupError
from flight.analysis import read_runs
from tests.made_up_runs import write_run, write_seeds


def test_a_curve_is_the_mean_of_finished_seeds_in_a_band_of_one_deviation(tmp_path):
    write_seeds(tmp_path, "a", [50, 54])
    write_run(tmp_path / "b", [10, 99], {"rounds": 2}, seed=2, status="failed")
    figure = read_runs(tmp_path).plot(x="bytes")
    (axes,) = figure.axes
    assert axes.lines[0].get_xydata().tolist() == [[0, 10], [2, 47], [4, 52]]
    assert axes.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(52 + math.sqrt(8))
    assert "n=2 of 3" in figure.legends[0].get_texts()[0].get_text()


def test_only_rounds_that_every_seed_scored_are_drawn(tmp_path):
    write_run(tmp_path / "a", [10, 90, 50])
    write_run(tmp_path / "b", [10, ..., 60], seed=1)
    assert read_runs(tmp_path).plot().axes[0].lines[0].get_xydata().tolist() == [[0, 10], [2, 55]]


def test_a_method_keeps_its_colour_across_panels_and_the_untrained_encoder_is_a_level(tmp_path):
    write_seeds(tmp_path, "a", [50], {"update.name": "fedema"})
    write_seeds(tmp_path, "b", [40])
    write_seeds(tmp_path, "c", [30], {"partition.name": "classes"})
    write_run(tmp_path / "untrained", [12])
    classes, iid = read_runs(tmp_path).plot(columns="partition").axes
    lines = {line.get_ydata()[-1]: line for line in (*classes.lines, *iid.lines)}
    assert lines[30].get_color() == lines[40].get_color() != lines[50].get_color()
    assert list(lines[12].get_ydata()) == [12, 12]


def test_nothing_to_draw_is_refused(tmp_path):
    write_run(tmp_path / "run", [10, 20], status="running")
    with pytest.raises(SetupError, match="nothing to plot"):
        read_runs(tmp_path).plot()


def test_curves_and_targets_in_simulated_time(tmp_path):
    for seed, clock in enumerate(([0, 4, 10], [0, 6, 30])):
        write_run(tmp_path / f"{seed}", [10, 40, 50], seed=seed, extra={"clock/total": clock})
    write_run(tmp_path / "untrained", [12])
    (axes,) = read_runs(tmp_path).plot(x="time").axes
    assert [[0, 10], [5, 40], [20, 50]] in [line.get_xydata().tolist() for line in axes.lines]
    assert axes.get_xlabel() == "simulated time (s)"
    write_run(tmp_path / "timeless", [10, 40, 50], {"aggregator.name": "fedadam"})
    with pytest.raises(SetupError, match="no simulated time for fedadam"):
        read_runs(tmp_path).plot(x="time")
    table = read_runs(tmp_path).table(target=45).markdown()
    assert "simulated seconds to" in table
    assert "20.00 ± 14.14" in table
    assert "without a clock" in table
