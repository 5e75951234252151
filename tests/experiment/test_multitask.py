from functools import cache

import pytest
import torch

from flight.config.catalogue import Catalogue
from flight.config.compose import load_settings
from flight.config.overrides import parse
from flight.data import load_images
from flight.errors import SetupError
from flight.experiment.assembly import build_aggregator, build_clients, build_federation
from tests.tiny_text import made_up, save_bert, write_rows

QUIET = "wandb.mode=disabled progress=false local.loop=lean"


@cache
def composed(choices):
    return load_settings(parse(f"{QUIET} {choices}".split()), Catalogue())


def train(settings):
    return build_federation(settings, build_clients(settings), None).fit(rounds=settings["rounds"]).metrics


def whole(data):
    return data.get_batch(torch.arange(len(data)))


def test_image_clients_have_heads_and_test_images_for_their_own_classes():
    clients = build_clients(
        composed(
            "experiment=atc_digits partition=dirichlet partition.alpha=0.3 partition.holdout=0.1 backbone.widths=[4]"
        )
    )
    source = load_images("digits", limit=300)
    heads = [clients.model(client).head.out_features for client in range(6)]
    assert len(set(heads)) > 1
    for client, names in enumerate(clients.record["head_classes"]):
        digits = torch.tensor([int(name) for name in names])
        assert len(digits) == heads[client]
        for data, original in (
            (clients.train[client], source.train.subset(clients.record["assignment"][client])),
            (clients.validation[client], source.train.subset(clients.record["holdout"][client])),
            (
                clients.client_test[client],
                source.test.subset(torch.isin(source.test.labels, digits).nonzero()[:, 0]),
            ),
        ):
            assert torch.equal(whole(data)[0], whole(original)[0])
            assert torch.equal(digits[data.labels], original.labels)


def test_the_baselines_run_on_the_same_clients():
    brief = "experiment=atc_digits rounds=1 local.steps=1 backbone.widths=[4] data.test_limit=40 aggregator="
    atc, local, fedavg, pooled = (composed(brief + name) for name in ("atc", "local", "fedavg", "pooled"))
    parts = build_clients(atc).train
    for settings in (local, fedavg):
        assert [data.fingerprint() for data in build_clients(settings).train] == [
            p.fingerprint() for p in parts
        ]
    assert train(fedavg)["client/5/test/top1"].notna().all()
    joined = build_clients(pooled)
    assert torch.equal(whole(joined.train[0])[0], torch.cat([whole(part)[0] for part in parts]))
    assert joined.model(0).label_sets == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]] * 3
    assert train(pooled)["updates/accepted"].iloc[-1] == 1


def test_mixed_sources_become_tasks_and_share_one_standardisation():
    sources = "{small:{name:digits,clients:1,limit:40},large:{name:digits,clients:2}}"
    words = (
        f"experiment=atc_mixed data.sources={sources} clients=3 data.size=8 data.limit=90 data.test_limit=20"
    )
    settings = composed(f"{words} rounds=3 aggregator.assign_rounds=1 local.steps=1 backbone.widths=[4]")
    clients = build_clients(settings)
    assert [len(data) for data in clients.train] == [45, 45, 40]
    images = torch.cat([whole(data)[0] for data in clients.train])
    assert clients.model(2).backbone.std.flatten().tolist() == pytest.approx(
        [images.std(correction=0).item()] * 3
    )
    last = train(settings).iloc[-1]
    assert last["task/small/test/top1"] == last["client/2/test/top1"]
    assert last["train/contrastive_loss"] > 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("experiment=atc_digits partition.per_client=1 clients=10", "holds one class"),
        ("experiment=atc_mixed clients=4", "Set clients=6"),
        ("experiment=atc_mixed data.sources={digits:{clients:6,limt:9}}", "Did you mean limit"),
        ("experiment=atc_digits aggregator.top_k={letters:2}", "names the tasks"),
        ("model=supervised aggregator=atc", "assign_rounds=0"),
        ("model=supervised aggregator=pooled", "clients=1"),
        ("model=text", "go together"),
    ],
)
def test_image_settings_that_cannot_work_are_refused(words, message):
    with pytest.raises(SetupError, match=message):
        train(composed(words))


@pytest.mark.slow
def test_the_digits_preset_ends_above_85_percent():
    assert train(composed("experiment=atc_digits"))["test/top1"].iloc[-1] > 85


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    pytest.importorskip("transformers")
    return save_bert(tmp_path_factory.mktemp("bert"), positions=512)


def text_settings(words, pretrained, root, **files):
    """A preset on made-up rows and a tiny model. `files` replaces the training rows of some folders."""
    settings = composed(words)
    for name, entry in settings["data"]["tasks"].items():
        write_rows(root / name / "train.jsonl", files.get(name) or made_up(entry["task"], 20))
        write_rows(root / name / "test.jsonl", made_up(entry["task"], 5, seed=1))
    model = {**settings["model"], "pretrained": str(pretrained)}
    return {**settings, "model": model, "data": {**settings["data"], "root": str(root)}}


BRIEF = "rounds=4 local.steps=1 aggregator.assign_rounds=2 aggregator.assign_steps=1"


def test_the_text_preset_runs_both_stages_and_scores_every_task(pretrained, tmp_path):
    metrics = train(text_settings(f"experiment=atc_text {BRIEF}", pretrained, tmp_path))
    assert metrics["atc/objective"].tolist()[1:] == ["mlm", "denoising", "task", "task"]
    last = metrics.iloc[-1]
    assert [sum(share > 0 for share in row) for row in last["atc/mixing"]] == [4, 4, 2, 2, 4, 4]
    assert last["train/contrastive_loss"] > 0
    assert last["task/ag_news/test/top1"] == (last["client/0/test/top1"] + last["client/1/test/top1"]) / 2
    scores = ["sst2/test/top1", "xquad_en/test/exact_match", "xquad_en/test/f1", "squad_qg/test/bleu"]
    assert all(0 <= last[f"task/{name}"] <= 100 for name in scores)


@pytest.mark.parametrize(
    ("aggregator", "shards"), [("fedavg", [(0, 8), (10, 18)]), ("pooled", [(0, 8, 10, 18)])]
)
def test_text_shards_are_consecutive_and_keep_their_ends_for_validation(
    pretrained, tmp_path, aggregator, shards
):
    rows = [{"text": "a cat", "label": number} for number in range(20)]
    words = f"experiment=atc_text partition.holdout=0.2 aggregator={aggregator}"
    clients = build_clients(text_settings(words, pretrained, tmp_path, ag_news=rows))
    for client, cuts in enumerate(shards):
        pairs = list(zip(cuts[::2], cuts[1::2], strict=True))
        assert whole(clients.train[client])["labels"].tolist() == [n for a, b in pairs for n in range(a, b)]
        assert whole(clients.validation[client])["labels"].tolist() == [
            b + n for _, b in pairs for n in (0, 1)
        ]
    assert sum(len(data) for data in clients.client_test) == 4 * 5


def test_without_a_list_of_tasks_the_folders_share_the_clients(pretrained, tmp_path):
    settings = text_settings("experiment=atc_text", pretrained, tmp_path)
    settings["data"]["tasks"] = None
    assert build_clients(settings).record["tasks"] == ["ag_news"] * 2 + ["squad_qg"] * 2 + [
        "sst2",
        "xquad_en",
    ]
    settings["data"]["root"] = str(tmp_path / "sst2")
    with pytest.raises(SetupError, match="5 rows within its test_limit for 6 clients"):
        build_clients(settings)


def test_text_settings_that_cannot_work_are_refused(pretrained, tmp_path):
    rows = [{"text": "a cat", "label": label} for label in (11, 12)]
    settings = text_settings("experiment=atc_text", pretrained, tmp_path, sst2=rows)
    with pytest.raises(SetupError, match=r"sst2/test\.jsonl, line 1: no training row has the label"):
        build_clients(settings)
    idle = {**settings["data"], "tasks": {"sst2": {"clients": 6, "beams": 2}}}
    with pytest.raises(SetupError, match="beams does nothing for classification"):
        build_clients({**settings, "data": idle})
    with pytest.raises(SetupError, match="partition=dirichlet is for images"):
        build_clients({**settings, "partition": {"name": "dirichlet"}})
    with pytest.raises(SetupError, match=r"Set data\.root"):
        build_clients(composed("experiment=atc_text"))


@pytest.mark.slow
def test_the_published_setting_takes_a_step_of_each_kind(pretrained, tmp_path):
    words = f"experiment=atc_text_published {BRIEF} aggregator.objective_order=cycle"
    settings = text_settings(words, pretrained, tmp_path)
    assert sorted(build_aggregator(settings, build_clients(settings)).top_k) == [8] * 9 + [16] * 9
    metrics = train(settings)
    assert len(metrics["atc/groups"][2]) == 5
    assert metrics["train/contrastive_loss"][4] > 0
    assert metrics[["task/cnn_dailymail/val/rougeL", "task/newsqa/test/f1"]].iloc[-1].notna().all()
