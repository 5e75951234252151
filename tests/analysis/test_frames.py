from flight.analysis import read_runs
from tests.made_up_runs import add_evaluation, write_run, write_seeds


def test_a_mean_over_a_frame_takes_in_no_unfinished_run(tmp_path):
    write_seeds(tmp_path, "a", [50, 60], linear=70)
    write_run(tmp_path / "b", [10, 99], {"rounds": 2}, seed=2, status="interrupted")
    runs = read_runs(tmp_path)
    summary = runs.summary()
    assert summary["status"].tolist() == ["finished", "finished", "interrupted"]
    assert summary[["knn/top1", "eval/linear/top1"]].mean().tolist() == [55, 70]
    assert runs.history().groupby("round")["knn/top1"].mean().tolist() == [10, 50, 55]
    assert len(runs.history(unfinished=True)) == 8


def test_clients_get_lines_of_their_own(tmp_path):
    blends = {"client/2/update/blend": [..., 0.2, ...], "client/10/update/blend": [..., 0.5, 0.7]}
    run = write_run(tmp_path / "run", [10, 20, 30], extra=blends)
    add_evaluation(run, 70, round=2, more={"client/3/eval/linear/top1": 65})
    runs = read_runs(tmp_path)
    assert runs.client_history()[["round", "client", "update/blend"]].to_numpy().tolist() == [
        [1, 2, 0.2],
        [1, 10, 0.5],
        [2, 10, 0.7],
    ]
    assert not any(name.startswith("client/") for name in runs.history())
    assert runs.evaluations().query("client == 3")[["metric", "value"]].to_numpy().tolist() == [
        ["eval/linear/top1", 65]
    ]
