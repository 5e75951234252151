"""A user with a W&B account. W&B's own functions write the files, and its online calls are replaced by a double."""

import os
import re
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import wandb
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args
from wandb.sdk.lib.config_util import save_config_file_from_dict
from wandb.sdk.lib.urls import DEFAULT_BASE_URL
from wandb.sdk.lib.wbauth import write_netrc_auth
from wandb.sdk.wandb_setup import singleton

import flight
from flight import Callback, SetupError
from flight.analysis import read_runs, read_wandb
from flight.config.overrides import parse
from flight.tracking import WandbTracker, offline, wandb_parts
from flight.tracking.wandb import add_to_run
from flight.tracking.wandb_account import choose_mode
from tests import wandb_guard
from tests.tiny import CrashAt, CrashError, federation, points, rows_of, summary_of
from tests.tracking.wandb_double import NO_PROBES, Double

KEY = "0" * 40
HOST = "https://wandb.invalid"
SYNC = "wandb sync 'my run/wandb'/offline-run-*"
pytestmark = pytest.mark.filterwarnings("error:W&B failed", "ignore:.*also in the clients' training data")
TINY = """experiment=quickstart data.limit=40 data.test_limit=20 clients=2 partition=iid rounds=1 local.steps=1
local.batch_size=8 local.loop=lean knn.k=5 evaluate=[] accelerator=cpu progress=false output=run""".split()


@pytest.fixture(autouse=True)
def double(tmp_path, monkeypatch):
    """A user who has never used W&B."""
    wandb.teardown()
    for name in list(os.environ):
        if name.startswith("WANDB_") and name != "WANDB_ERROR_REPORTING":
            monkeypatch.delenv(name)
    for name in ("WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    for name, value in NO_PROBES.items():
        monkeypatch.setenv(f"WANDB_{name.upper()}", str(value))
    monkeypatch.setenv("NETRC", str(tmp_path / ".netrc"))
    monkeypatch.chdir(tmp_path)
    double = Double(wandb.init)
    monkeypatch.setattr(wandb, "init", double.init)
    yield double
    wandb.teardown()


@pytest.fixture
def server(double):
    """The double, for a user who has the files that `wandb login --host` leaves."""
    write_netrc_auth(host=HOST, api_key=KEY)
    tell_wandb("base_url", HOST, globally=True)
    return double


def tell_wandb(key, value, globally=False):
    """Write W&B's settings file as its commands do, from another process: this one is not told."""
    files = wandb.Settings(settings_system=str(Path("settings").absolute())).read_system_settings()
    files.set(key, value, globally=globally)
    files.save()


def parts(folder="my run"):
    return sorted(path.name for path in Path(folder).glob("wandb/*run-*"))


def advised(caught):
    (line,) = {found[0] for each in caught if (found := re.search("wandb sync .*", str(each.message)))}
    return line


def train(*callbacks, rounds=4, folder="my run", **options):
    tracked = [*callbacks, WandbTracker(**options)]
    federation(callbacks=tracked, output=folder, test_data=points(9)).fit(rounds)
    return summary_of(Path(folder)).get("wandb")


def start_trial(monkeypatch, id, values):
    """Do what `wandb agent` does, and return the words that it would add to the command."""
    wandb.teardown()
    drawn = {key: {"value": value} for key, value in values.items()}
    save_config_file_from_dict(path := f"wandb/sweep-s/config-{id}.yaml", drawn)
    for name, value in {"SWEEP_ID": "s", "RUN_ID": id, "SWEEP_PARAM_PATH": path, "PROJECT": "swept"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    monkeypatch.setenv("WANDB_ENTITY", "team")
    return create_sweep_command_args({"args": drawn})["args_no_hyphens"]


def read_back(stored):
    run = SimpleNamespace(id="a", state="finished", config=stored.config, summary_metrics=stored.summary)
    run.scan_history = lambda **_: stored.history
    return read_wandb("team/flight", api=SimpleNamespace(runs=lambda *_, **__: [run]))


class Outage(Callback):
    def __init__(self, server):
        self._server = server

    def on_row(self, row, run):
        self._server.down = True


def test_the_guard_fails_a_test_that_would_go_online(double):
    """It is tried on a mock of W&B, so that a broken guard starts nothing either."""
    fake = mock.Mock(Api=type("Api", (), {}))
    fake.sdk.wandb_setup.singleton().settings.mode = "online"
    init = fake.init
    wandb_guard.guard(fake)
    for options in ({}, {"mode": "online"}, {"mode": "shared"}, {"settings": wandb.Settings(quiet=True)}):
        with pytest.raises(pytest.fail.Exception):
            fake.init(**options)
    init.assert_not_called()
    fake.init(settings=wandb.Settings(mode="offline"))
    init.assert_called_once()
    assert double._init.__code__ is fake.init.__code__
    assert wandb.login is wandb.Api.__init__ is wandb_guard.refuse


@pytest.mark.parametrize("host", [DEFAULT_BASE_URL, "https://api.wandb.ai"])
def test_a_login_is_found_under_the_new_and_the_old_name_of_the_server(host):
    assert choose_mode("auto") == "offline"
    with pytest.raises(SetupError, match="wandb login"):
        choose_mode("online")
    write_netrc_auth(host=host, api_key=KEY)
    assert choose_mode("auto") == choose_mode("online") == "online"


def test_the_users_own_server_is_the_one_that_is_asked(server):
    assert train(rounds=0)["mode"] == "online"
    assert [each["settings"].base_url for each in server.asked] == [HOST]


def test_a_default_entry_in_netrc_is_no_login():
    Path(".netrc").write_text("default login anonymous password me@example.org\n")
    with pytest.warns(UserWarning, match="netrc"):
        assert choose_mode("auto") == "offline"
    with pytest.raises(SetupError, match=r"netrc.*wandb login"):
        choose_mode("online")


@pytest.mark.parametrize("mode", ["offline", "disabled"])
def test_auto_obeys_wandbs_commands_and_an_explicit_mode_does_not(server, mode):
    tell_wandb("mode", mode)
    train(rounds=0, folder="auto")
    assert not server.asked
    assert len(list(Path("auto").glob("wandb/offline-run-*"))) == (mode == "offline")
    assert server.runs[train(rounds=0, mode="online")["id"]].rounds == [0]


def test_a_choice_made_in_python_or_between_two_runs_is_obeyed(server, monkeypatch):
    tell_wandb("mode", "online")
    assert choose_mode("auto") == "online"
    tell_wandb("mode", "disabled")
    assert choose_mode("auto") == "disabled"
    tell_wandb("mode", "online")
    wandb.setup(wandb.Settings(mode="offline"))
    assert choose_mode("auto") == "offline"
    monkeypatch.setenv("WANDB_MODE", "disabled")
    assert choose_mode("auto") == "disabled"


@pytest.mark.parametrize("mode", ["offline", "disabled"])
@pytest.mark.parametrize("way", ["setting", "command", "variable"])
@pytest.mark.parametrize(("first", "rounds"), [("disabled", 1), ("auto", 1), ("auto", 2)])
def test_a_repeated_command_and_its_evaluation_upload_nothing_against_a_choice(
    server, monkeypatch, first, rounds, way, mode
):
    train(rounds=1, mode=first)
    before = parts()
    server.asked.clear()
    if way == "command":
        tell_wandb("mode", mode)
    elif way == "variable":
        monkeypatch.setenv("WANDB_MODE", mode)
    train(rounds=rounds, mode=mode if way == "setting" else "auto")
    add_to_run(Path("my run"), {"eval/knn/top1": 50})
    assert not server.asked
    assert (parts() == before) == (mode == "disabled")


def test_an_evaluation_follows_the_mode_of_the_command_that_asks_for_it(server):
    flight.build(TINY).fit()
    flight.build([*TINY, "wandb.mode=disabled", "evaluate=[knn]"]).fit()
    assert len(parts("run")) == len(server.asked) == 1
    flight.build(TINY).fit()
    outcome = flight.evaluate_run("run", ["protocol=knn", "name=again"])
    (stored,) = server.runs.values()
    assert (stored.rounds, stored.summary["eval/again/top1"]) == ([0, 1], outcome.top1)


def test_a_run_trained_offline_is_not_uploaded_by_repeating_or_evaluating_it(server):
    train(mode="offline")
    train()
    add_to_run(Path("my run"), {"eval/knn/top1": 50})
    assert (server.asked, len(parts())) == ([], 2)


def test_an_evaluation_does_not_hide_the_rounds_that_wandb_lacks(server):
    stored = server.runs[train(rounds=1)["id"]]
    tell_wandb("mode", "disabled")
    train()
    tell_wandb("mode", "online")
    add_to_run(Path("my run"), {"round": 4, "eval/knn/top1": 50})
    train()
    assert stored.rounds == list(range(5))


def test_what_wandb_would_refuse_is_refused_before_training(monkeypatch):
    with pytest.raises(SetupError, match=r"wandb\.tags"):
        WandbTracker(tags=["a" * 65])
    monkeypatch.setenv("WANDB_MODE", "ofline")
    with pytest.raises(SetupError, match="ofline"):
        train()
    assert train(mode="disabled") is None


def test_wandbs_variables_beat_the_defaults_and_lose_to_settings(server, monkeypatch):
    def labels(folder, **options):
        start = server.runs[train(rounds=0, folder=folder, **options)["id"]].start
        return [start.project, start.run_group, start.display_name, start.tags]

    assert labels("a")[::2] == ["flight", "a"]
    for name, value in {"PROJECT": "p", "RUN_GROUP": "g", "NAME": "n", "TAGS": "x,y"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    assert labels("b") == ["p", "g", "n", ["x", "y"]]
    assert labels("c", project="flight", group="mine", name="own", tags=[]) == ["flight", "mine", "own", []]


def test_without_a_server_every_row_is_kept_and_the_users_own_run_goes_on(server):
    server.down = True
    with wandb.init(id="own", mode="offline", resume="allow", settings={"backup_sync_dir_fn": print}) as own:
        with pytest.warns(UserWarning, match="cannot be reached") as caught:
            link = train()
        own.log({"round": 7})
    assert (link["mode"], offline.rounds(Path("wandb"), "own")) == ("offline", {7})
    server.sync(advised(caught))
    assert server.runs[link["id"]].rounds == list(range(5))


@pytest.mark.parametrize(
    ("mode", "variable", "seconds"), [("auto", None, 10), ("online", None, 60), ("auto", "3", 3)]
)
def test_the_wait_for_the_server_is_short_unless_online_was_asked_for(
    server, monkeypatch, mode, variable, seconds
):
    if variable:
        monkeypatch.setenv("WANDB_INIT_TIMEOUT", variable)
    train(rounds=0, mode=mode)
    (asked,) = server.asked
    assert (asked["settings"].init_timeout, asked["settings"].finish_timeout) == (seconds, 60)


def test_restarts_online_and_offline_add_up_to_one_finished_run(server):
    for crash, mode in ((1, "auto"), (2, "auto"), (3, "offline"), (4, "offline")):
        with pytest.raises(CrashError):
            train(CrashAt(crash), rounds=5, mode=mode)
    with pytest.warns(UserWarning, match="logged offline") as caught:
        link = train(rounds=5)
    server.sync(advised(caught))
    assert list(server.runs) == [link["id"]]
    stored = server.runs[link["id"]]
    sent = [{key: value for key, value in row.items() if key[0] != "_"} for row in stored.history]
    assert sorted(sent, key=lambda row: row["round"]) == rows_of(Path("my run"))
    assert (stored.summary["status"], stored.summary["round"], stored.exit_code) == ("finished", 5, 0)
    last = rows_of(Path("my run"))[-1]
    assert {key: stored.summary[key] for key in last} == last


def test_a_late_sync_does_not_bring_back_an_older_evaluation(server):
    stored = server.runs[train(rounds=0)["id"]]
    tell_wandb("mode", "offline")
    add_to_run(Path("my run"), {"eval/knn/top1": 50})
    tell_wandb("mode", "online")
    wandb.teardown()
    with pytest.warns(UserWarning, match="logged offline") as caught:
        add_to_run(Path("my run"), {"eval/knn/top1": 60})
    assert stored.summary["eval/knn/top1"] == 60
    server.sync(advised(caught))
    assert stored.summary["eval/knn/top1"] == 60


def test_a_row_whose_summary_alone_reached_the_server_is_sent_again(server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(wandb_parts.Part, "finish", lambda part, code: part.session.finish(code))  # unconfirmed
        stored = server.runs[train(rounds=2)["id"]]
    stored.summary["_step"] = stored.history.pop()["_step"] - 1
    train()
    assert stored.rounds == list(range(5))


@pytest.mark.parametrize("remedy", ["sync", "repeat", "repeat offline"])
def test_an_upload_that_did_not_finish_is_reported_and_can_be_completed(server, remedy):
    with pytest.warns(UserWarning, match="did not finish") as caught:
        stored = server.runs[train(Outage(server))["id"]]
    server.down = False
    assert (stored.rounds, summary_of(Path("my run"))["status"]) == ([], "finished")
    if remedy == "sync":
        server.sync(advised(caught))
        assert stored.rounds == list(range(5))
    train(mode="offline" if remedy == "repeat offline" else "auto")
    server.sync(SYNC)
    assert (stored.rounds, stored.summary["status"], stored.exit_code) == (list(range(5)), "finished", 0)


def test_wandb_sync_has_the_option_that_is_advised():
    from wandb.cli.cli import sync

    assert any("--include-online" in option.opts for option in sync.params)


def test_a_failure_of_wandb_stops_no_training(server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(wandb.Run, "log", lambda *_: 1 / 0)
        with pytest.warns(UserWarning, match="W&B failed"):
            stored = server.runs[train()["id"]]
    assert (len(rows_of(Path("my run"))), stored.exit_code) == (5, 1)
    train()
    assert (stored.rounds, stored.exit_code) == (list(range(5)), 0)


def test_a_run_evaluated_offline_is_read_back_whole_after_the_sync(server, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_GROUP", "at training")
    flight.build([*TINY, "wandb.mode=offline"]).fit()
    monkeypatch.setenv("WANDB_RUN_GROUP", "later")
    monkeypatch.setenv("WANDB_TAGS", "later")
    flight.build([*TINY, "wandb.mode=offline", "evaluate=[knn]"]).fit()
    shutil.move("run", "moved")
    records = list(offline.records(Path("moved/wandb")))
    assert [each.metric.step_metric for each in records if each.metric.glob_name] == ["round"] * 2
    server.sync("wandb sync moved/wandb/offline-run-*")
    (stored,) = server.runs.values()
    assert (stored.rounds, stored.start.run_group, stored.start.tags) == ([0, 1], "at training", [])
    assert read_back(stored).table("knn/top1").csv() == read_runs("moved").table("knn/top1").csv()
    assert len(read_back(stored).evaluations()) == len(read_runs("moved").evaluations()) > 0


@pytest.mark.parametrize("mode", ["online", "offline"])
def test_the_weights_are_uploaded_also_from_a_copy_of_the_folder(server, monkeypatch, mode):
    monkeypatch.setenv("WANDB_DATA_DIR", str(Path("staged").absolute()))
    link = train(rounds=1, mode=mode, artifact=True)
    wandb.teardown()
    shutil.rmtree("staged", ignore_errors=True)
    shutil.move("my run", "laptop/my run")
    monkeypatch.chdir("laptop")
    server.sync(SYNC)
    weights = {"model.safetensors": Path("my run/model.safetensors").read_bytes()}
    assert server.runs[link["id"]].artifacts == {f"model-{link['id']}": weights}


def test_each_trial_gets_every_row_of_a_folder_that_is_half_done_or_finished(server, monkeypatch):
    with pytest.raises(CrashError):
        train(CrashAt(3), mode="offline")
    for id in ("first", "second", "second"):
        start_trial(monkeypatch, id, {})
        assert train(project="mine") == {"id": id, "project": "swept", "entity": "team", "mode": "online"}
        stored = server.runs[id]
        assert (stored.rounds, stored.summary["status"], stored.exit_code) == (list(range(5)), "finished", 0)


def test_a_second_run_in_one_trial_is_told_that_its_rounds_are_taken(server, monkeypatch):
    start_trial(monkeypatch, "trial", {})
    train(rounds=2)
    train(rounds=3)
    shutil.move("my run", "first run")
    with pytest.warns(UserWarning, match="already has rounds 0 to 3 of another run"):
        train(rounds=3)
    assert server.runs["trial"].rounds == [0, 1, 2, 3]


def test_a_trial_keeps_its_settings_its_drawn_values_and_its_evaluations(server, monkeypatch):
    drawn = {"aggregator": "feddyn", "local.clip_norm": None, "init": None}
    flight.build([*TINY, *(words := start_trial(monkeypatch, "first", drawn)), "evaluate=[knn]"]).fit()
    start_trial(monkeypatch, "second", drawn)
    flight.build([*TINY, *words, "evaluate=[knn]"]).fit()
    for stored in (server.runs["first"], server.runs["second"]):
        assert stored.config["aggregator"] == "feddyn"
        assert stored.summary["eval/knn/top1"] == read_runs("run").table("eval/knn/top1").frame()["mean"][0]
        assert read_back(stored)._records[0].config == read_runs("run")._records[0].config


def test_a_trial_that_a_python_function_has_opened_gets_the_rows_and_keeps_its_mode(server, monkeypatch):
    start_trial(monkeypatch, "trial", {"lr": 0.1})
    with wandb.init(mode="offline", resume="allow", settings={"backup_sync_dir_fn": print}) as trial:
        assert train()["mode"] == "offline"
        add_to_run(Path("my run"), {"eval/knn/top1": 50})
        trial.summary["own"] = 1
    assert not server.asked
    server.sync("wandb sync wandb/offline-run-*")
    stored = server.runs["trial"]
    assert (stored.rounds, stored.summary["own"], stored.config["lr"]) == (list(range(5)), 1, 0.1)
    assert read_back(stored)._records[0].finished


def test_an_offline_tracker_logs_nothing_to_a_trial_that_is_open_online(monkeypatch):
    start_trial(monkeypatch, "trial", {})
    trial = mock.Mock(id="trial", offline=False)
    monkeypatch.setattr(type(singleton()), "most_recent_active_run", trial)
    with pytest.warns(UserWarning, match="already open online"):
        train(mode="offline")
    assert not trial.mock_calls


def test_values_are_read_as_an_agent_writes_them(monkeypatch):
    assert parse(["data.label_column=None", "a='None'"]) == {"data.label_column": "None", "a": "None"}
    drawn = {"a": None, "b": [None, "x y", 1e-5], "c": {"d": True}, "e": "Nonesuch", "backbone.weights": None}
    assert parse(start_trial(monkeypatch, "trial", drawn)) == drawn
