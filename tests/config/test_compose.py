import pytest

from flight import SetupError
from flight.config.catalogue import BUILT_IN, Catalogue
from flight.config.compose import load_settings
from flight.config.naming import group_name, run_folder
from flight.config.overrides import expand, parse
from flight.experiment.parts import arguments


def load(line, *folders):
    return load_settings(parse(line.split() if isinstance(line, str) else line), Catalogue(folders))


@pytest.mark.parametrize(
    ("name", "kind", "switches"),
    [
        ("symmetric", "SimSiam", {"predictor": "none", "stop_gradient": True}),
        ("symmetric_no_sg", "SimSiam", {"predictor": "none", "stop_gradient": False}),
        ("simsiam", "SimSiam", {"predictor": "mlp", "stop_gradient": True}),
        ("simsiam_no_sg", "SimSiam", {"predictor": "mlp", "stop_gradient": False}),
        ("byol", "BYOL", {"predictor": "mlp", "stop_gradient": True, "ema": True, "momentum": 0.99}),
        ("byol_no_sg", "BYOL", {"stop_gradient": False, "ema": True}),
        ("byol_no_predictor", "BYOL", {"predictor": "none", "ema": True}),
        ("byol_no_ema", "BYOL", {"stop_gradient": True, "ema": False}),
        ("byol_no_ema_no_sg", "BYOL", {"stop_gradient": False, "ema": False}),
        ("simclr", "SimCLR", {"temperature": 0.07}),
        ("moco", "MoCo", {"projector": "linear", "temperature": 0.07, "queue": 4096}),
        ("moco_v2", "MoCo", {"projector": "mlp", "temperature": 0.2}),
    ],
)
def test_each_variant_has_its_published_recipe(name, kind, switches):
    settings = load(f"model={name} data=cifar10")
    assert (
        settings["model"].items() >= {"name": name, "_target_": f"flight.models.{kind}", **switches}.items()
    )
    local = settings["local"]
    assert (local["lr"], local["epochs"], local["batch_size"], local["weight_decay"]) == (0.032, 5, 128, 5e-4)
    expected = ("constant", 0.4) if name == "moco" else ("cosine", 0.8)
    assert (local["schedule"], settings["augment"]["brightness"]) == expected


def test_defaults_follow_the_choices():
    supervised = load("model=supervised")
    assert (supervised["augment"]["name"], supervised["local"]["schedule"]) == ("none", "constant")
    assert load("")["augment"]["flip"] == 0
    assert load("partition=natural")["clients"] is None
    assert (
        load("local.steps=3")["local"]["epochs"],
        load("local.steps=3 ~local.epochs")["local"]["steps"],
    ) == (None, 3)


@pytest.mark.parametrize("model", ["moco", "simclr", "supervised"])
def test_a_presets_recipe_survives_another_model_and_other_data(model):
    plain = load("experiment=cifar10_small")
    changed = load(f"experiment=cifar10_small model={model} data=folder data.root=/x")
    assert (changed["local"], changed["augment"]) == (plain["local"], plain["augment"])
    assert changed["data"]["limit"] == 10000
    assert arguments(changed["model"]).get("temperature") == (None if model == "supervised" else 0.2)


def test_a_method_is_the_same_experiment_as_its_overrides():
    by_method = load("experiment=quickstart method=fedsimclr")
    assert run_folder(by_method) == run_folder(load("experiment=quickstart model=simclr update=replace"))
    assert load("experiment=quickstart method=centralised")["partition"]["name"] == "iid"


@pytest.mark.parametrize("method", Catalogue().files["method"])
def test_a_method_never_inherits_an_experiments_update_rule(method):
    assert load("experiment=quickstart")["update"]["name"] == "fedema"
    assert load(f"experiment=quickstart method={method}")["update"] == load(f"method={method}")["update"]


def test_ldawa_takes_an_update_rule_from_the_command_line():
    assert load("experiment=quickstart method=ldawa update=fedu")["update"]["name"] == "fedu"


@pytest.mark.parametrize("experiment", ["quickstart", "cifar10_small", "fedema_cifar10"])
def test_an_experiment_keeps_fedxs_two_temperatures_equal(experiment):
    model = load(f"experiment={experiment} method=fedx")["model"]
    assert model["temperature"] == model["target_temperature"]


def test_only_what_affects_results_names_a_run():
    base = run_folder(load("local.lr=1"))
    assert (
        run_folder(load("local.lr=1.0 workers=2 local.loop=lean wandb.mode=disabled evaluate_every=3"))
        == base
    )
    assert base not in (
        run_folder(load("local.lr=1 seed=1")),
        run_folder(load("local.lr=1 update.threshold=1")),
    )
    assert group_name(load("seed=1")) == group_name(load("seed=2")) != group_name(load("rounds=2"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("ruonds=1", "Did you mean rounds"),
        ("+ruonds=1", "Did you mean rounds"),
        ("lr=1", "Did you mean local.lr"),
        ("modle=byol", "Did you mean model"),
        ("model=boyl", "Did you mean byol"),
        ("aggregator.alpha=1", "aggregator=fedavg takes no settings"),
        ("model.momentun=1", "Did you mean model.momentum"),
        ("model.name=simclr", "is unknown"),
        ("rounds=abc", "rounds=abc: it should be a valid integer"),
        ("rounds=true", "valid integer"),
        ("local.lr=0", "greater than 0"),
        ("local.loop=leen", "Did you mean lean"),
        ("model.ema=no", "true or false"),
        ("local=3", "local is unknown"),
        ("seed=0,1", "Add -m"),
        ("quickstart", "KEY=VALUE"),
        ("method=untrained rounds=3", "means rounds=0"),
        ("method=fedema model=moco", "means model=byol"),
        ("seed=[1", "cannot be read"),
        ("seed=${nothing}", "nothing"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(line, message):
    with pytest.raises(SetupError, match=message):
        load(line)


@pytest.mark.parametrize("root", ["/my photos, 2024/été", "/a/[red]/${a}", r"/a/\${b}=c", "/007"])
def test_paths_are_taken_as_typed(root):
    assert load(["data=folder", f"data.root={root}"])["data"]["root"] == root
    assert expand([f"data.root={root}"]) == [{"data.root": root}]


def test_moving_the_data_keeps_the_runs_folder():
    assert run_folder(load("data=cifar10 data.root=/scratch/1")) == run_folder(load("data=cifar10"))
    own = [run_folder(load(f"data=folder data.root={root}")) for root in ("/a/cats", "/b/cats", "/a/dogs")]
    assert own[0] == own[1] != own[2]


def test_a_sweep_is_the_product_of_its_lists():
    cells = expand(["model=byol,moco", "seed=range(2)", "backbone.widths=[1,2]"])
    assert [tuple(cell.values()) for cell in cells] == [
        (m, s, [1, 2]) for m in ("byol", "moco") for s in (0, 1)
    ]


@pytest.mark.parametrize("name", sorted(path.stem for path in BUILT_IN.glob("experiment/*.yaml")))
def test_every_preset_composes(name):
    assert load(f"experiment={name}")["experiment"] == name


def own(tmp_path, text, name="mine"):
    (tmp_path / "my conf" / "experiment").mkdir(parents=True)
    (tmp_path / "my conf" / "experiment" / f"{name}.yaml").write_bytes(text.encode())
    return tmp_path / "my conf"


@pytest.mark.parametrize("start", ["# @package _global_\n", "# @package _global_\r\n"])
def test_a_users_preset_sees_the_command_line(start, tmp_path):
    folder = own(tmp_path, start + "evaluate_every: ${rounds}\nlocal: {lr: 1e-3}\n")
    settings = load("experiment=mine rounds=7", folder)
    assert (settings["evaluate_every"], settings["local"]["lr"]) == (7, 0.001)


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        ("# @package _global_\nruonds: 1\n", "mine", "Did you mean rounds"),
        ("# @package _global_\nmodel: {momentun: 1}\n", "mine", "Did you mean momentum"),
        ("# @package _global_\nmodel: simclr\n", "mine", "override /model"),
        ("# @package _global_\nrounds: [\n", "mine", "cannot be combined"),
        ("\ufeff# @package _global_\nrounds: 1\n", "mine", "byte-order mark"),
        ("---\n# @package _global_\nrounds: 1\n", "mine", "no `---`"),
        ("rounds: 1\n", "mine", "@package _global_"),
        ("# @package _global_\n", "quickstart", "is hidden by"),
    ],
)
def test_mistakes_in_a_users_preset_are_refused(text, name, message, tmp_path):
    with pytest.raises(SetupError, match=message):
        load(f"experiment={name}", own(tmp_path, text, name))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("seed=range(100001)", "too many values"),
        ("seed=shuffle(range(100001))", "too many values"),
        ("local.lr=range(0,1,0.000001)", "too many values"),
        ("seed=range(400) rounds=range(400)", "160,000 cells"),
        ("seed=range(0,5,0)", "step of 0"),
    ],
)
def test_a_sweep_without_a_near_end_is_refused(line, message):
    with pytest.raises(SetupError, match=message):
        expand(line.split())


def test_the_best_preset_has_the_small_ones_budget_and_keeps_its_recipe_when_centralised():
    small, best = load("experiment=cifar10_small"), load("experiment=cifar10_small_best")
    central = load("experiment=cifar10_small_best method=centralised")
    for key in ("data", "partition", "clients", "clients_per_round", "backbone", "rounds", "local", "knn"):
        assert best[key] == small[key]
    for key in ("model", "rules", "augment", "local", "rounds"):
        assert central[key] == best[key]
    assert (best["model"]["name"], best["rules"]["feddecorr"]["weight"]) == ("simclr", 0.03)
    assert central["clients"] == 1
