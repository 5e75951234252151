"""W&B's real client and commands, in an empty home folder and against a stand-in for the server on loopback."""

import os
import re
import shlex
import shutil
import socket
import warnings
from glob import glob
from pathlib import Path
from types import SimpleNamespace

import pytest
import wandb
from click.testing import CliRunner
from wandb.cli.cli import cli
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args
from wandb.sdk.lib.config_util import save_config_file_from_dict
from wandb.sdk.lib.urls import DEFAULT_BASE_URL
from wandb.sdk.lib.wbauth import write_netrc_auth

import flight
from flight import Callback, SetupError
from flight.analysis import read_runs, read_wandb
from flight.config.overrides import parse
from flight.tracking import WandbTracker, offline, wandb_parts
from flight.tracking.wandb_account import choose_mode
from tests.tiny import CrashAt, CrashError, federation, points, rows_of, summary_of
from tests.tracking.wandb_server import Server

KEY = "0" * 40
pytestmark = pytest.mark.filterwarnings("ignore:.*also in the clients' training data")
TINY = """experiment=quickstart data.limit=40 data.test_limit=20 clients=2 partition=iid rounds=1 local.steps=1
local.batch_size=8 local.loop=lean knn.k=5 evaluate=[] accelerator=cpu progress=false output=run""".split()


@pytest.fixture(autouse=True)
def stand_in(tmp_path, monkeypatch):
    """A user who has never used W&B. The stand-in is also the proxy, so a request for another host fails the test."""
    wandb.teardown()
    for name in list(os.environ):
        if name.startswith("WANDB_") or name == "NETRC" or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name in ("HOME", "USERPROFILE", "WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with Server() as server:
        for name, value in {
            "HTTP_PROXY": server.url,
            "HTTPS_PROXY": server.url,
            "NO_PROXY": "127.0.0.1",
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_X_DISABLE_STATS": "true",
            "WANDB_X_DISABLE_META": "true",
            "WANDB_X_DISABLE_MACHINE_INFO": "true",
            "WANDB_X_SAVE_REQUIREMENTS": "false",
            "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": server.url,  # by default, a cloud's own address
        }.items():
            monkeypatch.setenv(name, value)
        yield server
        server.down = False
        wandb.teardown()
        server.shutdown()
    assert not server.strays


@pytest.fixture
def server(stand_in):
    """It leaves the files that `wandb login --host` leaves."""
    write_netrc_auth(host=stand_in.url, api_key=KEY)
    files = wandb.Settings(settings_system=str(Path.home() / ".config/wandb/settings")).read_system_settings()
    files.set("base_url", stand_in.url, globally=True)
    files.save()
    return stand_in


def command(line):
    """Run one of W&B's commands as a shell would, and then forget it as a new process would."""
    words = [found for word in shlex.split(line)[1:] for found in glob(word) or [word]]
    result = CliRunner().invoke(cli, words)
    wandb.teardown()
    assert result.exit_code == 0, result.output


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


@pytest.mark.parametrize("host", [DEFAULT_BASE_URL, "https://api.wandb.ai"])
def test_a_login_is_found_under_the_new_and_the_old_name_of_the_server(host):
    assert choose_mode("auto") == "offline"
    with pytest.raises(SetupError, match="wandb login"):
        choose_mode("online")
    write_netrc_auth(host=host, api_key=KEY)
    assert choose_mode("auto") == choose_mode("online") == "online"


def test_a_default_entry_in_netrc_is_no_login():
    Path(".netrc").write_text("default login anonymous password me@example.org\n")
    with pytest.warns(UserWarning, match="netrc"):
        assert choose_mode("auto") == "offline"
    with pytest.raises(SetupError, match=r"netrc.*wandb login"):
        choose_mode("online")


@pytest.mark.parametrize("mode", ["offline", "disabled"])
def test_auto_obeys_wandbs_commands_and_an_explicit_mode_does_not(server, mode):
    command(f"wandb {mode}")
    train(rounds=0, folder="auto")
    assert not server.runs
    assert len(list(Path("auto").glob("wandb/offline-run-*"))) == (mode == "offline")
    assert server.runs[train(rounds=0, mode="online")["id"]].rounds == [0]


def test_a_choice_made_in_python_or_between_two_runs_is_obeyed(server, monkeypatch):
    command("wandb enabled")
    assert choose_mode("auto") == "online"
    wandb.setup(wandb.Settings(mode="offline"))
    assert choose_mode("auto") == "offline"
    monkeypatch.setenv("WANDB_MODE", "disabled")
    assert choose_mode("auto") == "disabled"


def test_what_wandb_would_refuse_is_refused_before_training(monkeypatch):
    with pytest.raises(SetupError, match=r"wandb\.tags"):
        WandbTracker(tags=["a" * 65])
    monkeypatch.setenv("WANDB_MODE", "ofline")
    with pytest.raises(SetupError, match="ofline"):
        train()
    assert train(mode="disabled") is None


def test_wandbs_variables_beat_the_defaults_and_lose_to_settings(server, monkeypatch):
    def labels(folder, **options):
        fields = server.runs[train(rounds=0, folder=folder, **options)["id"]].fields
        return [fields.get(key) for key in ("project", "groupName", "displayName", "tags")]

    assert labels("a")[::2] == ["flight", "a"]
    for name, value in {"PROJECT": "p", "RUN_GROUP": "g", "NAME": "n", "TAGS": "x,y"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    assert labels("b") == ["p", "g", "n", ["x", "y"]]
    assert labels("c", project="flight", group="mine", name="own", tags=[]) == ["flight", "mine", "own", None]


def test_without_a_server_every_row_is_kept_and_the_users_own_run_goes_on(server, monkeypatch):
    monkeypatch.setattr(wandb_parts, "AUTO_PATIENCE_SECONDS", 0.2)
    with wandb.init(id="own", project="own") as own:
        server.down = True
        with pytest.warns(UserWarning, match="cannot be reached") as caught:
            link = train()
        server.down = False
        own.log({"round": 7})
    assert (link["mode"], server.runs["own"].rounds) == ("offline", [7])
    command(advised(caught))
    assert server.runs[link["id"]].rounds == list(range(5))


def test_a_refused_connection_is_met_like_a_failing_server(server, monkeypatch):
    monkeypatch.setattr(wandb_parts, "AUTO_PATIENCE_SECONDS", 0.2)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        monkeypatch.setenv("WANDB_API_KEY", KEY)
        with pytest.warns(UserWarning, match="cannot be reached"):
            assert train()["mode"] == "offline"
    assert [row["round"] for row in offline.history(Path("my run/wandb"))] == list(range(5))
    (log,) = Path("my run/wandb").glob("run-*/logs/debug.log")
    assert "with 0.2 second timeout" in log.read_text()


def test_restarts_online_and_offline_add_up_to_one_finished_run(server):
    for crash, mode in ((1, "auto"), (2, "auto"), (3, "offline"), (4, "offline")):
        with pytest.raises(CrashError):
            train(CrashAt(crash), rounds=5, mode=mode)
    with pytest.warns(UserWarning, match="logged offline") as caught:
        link = train(rounds=5)
    command(advised(caught))
    assert list(server.runs) == [link["id"]]
    stored = server.runs[link["id"]]
    sent = [{key: value for key, value in row.items() if key[0] != "_"} for row in stored.history]
    assert sorted(sent, key=lambda row: row["round"]) == rows_of(Path("my run"))
    assert (stored.summary["status"], stored.summary["round"], stored.exit_code) == ("finished", 5, 0)


def test_a_row_whose_summary_alone_reached_the_server_is_sent_again(server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(wandb_parts.Part, "finish", lambda part, code: part.session.finish(code))  # unconfirmed
        stored = server.runs[train(rounds=2)["id"]]
    stored.summary["_step"] = stored.history.pop()["_step"] - 1
    train()
    assert stored.rounds == list(range(5))


@pytest.mark.parametrize("remedy", ["sync", "repeat", "repeat offline"])
def test_an_upload_that_did_not_finish_is_reported_and_can_be_completed(server, monkeypatch, remedy):
    with monkeypatch.context() as patch:
        patch.setenv("WANDB_FINISH_TIMEOUT", "0.2")
        with pytest.warns(UserWarning, match="did not finish") as caught:
            stored = server.runs[train(Outage(server))["id"]]
    wandb.teardown()
    server.down = False
    assert (stored.rounds, summary_of(Path("my run"))["status"]) == ([], "finished")
    if remedy == "sync":
        assert advised(caught).startswith("wandb sync --include-online ")
        command(advised(caught))
    train(mode="offline" if remedy == "repeat offline" else "auto")
    command("wandb sync 'my run/wandb'")
    assert (stored.rounds, stored.summary["status"], stored.exit_code) == (list(range(5)), "finished", 0)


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
    command("wandb sync moved/wandb/offline-run-*")
    (stored,) = server.runs.values()
    assert (stored.rounds, stored.fields["groupName"], stored.fields["tags"]) == ([0, 1], "at training", [])
    assert read_back(stored).table("knn/top1").csv() == read_runs("moved").table("knn/top1").csv()
    assert len(read_back(stored).evaluations()) == len(read_runs("moved").evaluations()) > 0


@pytest.mark.parametrize("mode", ["online", "offline"])
def test_the_weights_are_uploaded_also_from_a_copy_of_the_folder(server, monkeypatch, mode):
    monkeypatch.setenv("WANDB_DATA_DIR", str(Path("staged").absolute()))
    train(rounds=1, mode=mode, artifact=True)
    wandb.teardown()
    shutil.rmtree("staged", ignore_errors=True)
    shutil.move("my run", "laptop/my run")
    monkeypatch.chdir("laptop")
    command("wandb sync 'my run/wandb'")
    assert server.uploads["/model.safetensors"] == Path("my run/model.safetensors").read_bytes()
    assert server.committed == [f"model-{id}" for id in server.runs]


def test_each_trial_gets_every_row_of_a_folder_that_is_half_done_or_finished(server, monkeypatch):
    with pytest.raises(CrashError):
        train(CrashAt(3), mode="offline")
    for id in ("first", "second", "second"):
        start_trial(monkeypatch, id, {})
        assert train(project="mine") == {"id": id, "project": "swept", "entity": "team", "mode": "online"}
        stored = server.runs[id]
        assert (stored.rounds, stored.summary["status"], stored.exit_code) == (list(range(5)), "finished", 0)


def test_a_trial_keeps_its_settings_its_drawn_values_and_its_evaluations(server, monkeypatch):
    drawn = {"aggregator": "feddyn", "local.clip_norm": None, "init": None}
    flight.build([*TINY, *(words := start_trial(monkeypatch, "first", drawn)), "evaluate=[knn]"]).fit()
    start_trial(monkeypatch, "second", drawn)
    flight.build([*TINY, *words, "evaluate=[knn]"]).fit()
    for stored in (server.runs["first"], server.runs["second"]):
        assert stored.config["aggregator"] == "feddyn"
        assert stored.summary["eval/knn/top1"] == read_runs("run").table("eval/knn/top1").frame()["mean"][0]
        assert read_back(stored)._records[0].config == read_runs("run")._records[0].config


def test_a_trial_that_a_python_function_has_opened_gets_the_rows(server, monkeypatch):
    start_trial(monkeypatch, "trial", {"lr": 0.1})
    with wandb.init() as trial, warnings.catch_warnings():
        warnings.filterwarnings("error", "W&B")
        train()
        trial.summary["own"] = 1
    stored = server.runs["trial"]
    assert (stored.rounds, stored.summary["own"], stored.config["lr"]) == (list(range(5)), 1, 0.1)
    assert read_back(stored)._records[0].finished


def test_values_are_read_as_an_agent_writes_them(monkeypatch):
    assert parse(["data.label_column=None", "a='None'"]) == {"data.label_column": "None", "a": "None"}
    drawn = {"a": None, "b": [None, "x y", 1e-5], "c": {"d": True}, "e": "Nonesuch", "backbone.weights": None}
    assert parse(start_trial(monkeypatch, "trial", drawn)) == drawn
