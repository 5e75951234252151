"""Clients that hold parts of one source of images and train one kind of model."""

from flight.config.lists import parts_of
from flight.config.targets import builds
from flight.core import seeding
from flight.core.contracts import traits
from flight.data import ImageData, Partition, partition
from flight.data.checks import listed
from flight.data.partitions.unseen import seen_indices, without_unseen
from flight.errors import SetupError
from flight.experiment import parts
from flight.experiment.clients import Clients
from flight.experiment.parts import Settings


def build_clients(settings: Settings) -> Clients:
    data = parts.build_data(settings)
    name = settings["model"]["name"]
    uses_labels = traits(parts.target(settings, "model")).uses_labels
    if settings.get("labelled") is not None and not uses_labels:
        raise SetupError(
            f"labelled has no effect with model={name}, which trains without labels. Leave it out, or use "
            "model=supervised. To score an encoder with few labels, use `flight evaluate` with a fraction."
        )
    if uses_labels and not (data.train.labels >= 0).any():
        remedy = " data.label_column names the labels' column." if "columns" in data.record else ""
        raise _unlabelled(name, remedy)
    dealt = deal(settings, data)
    if uses_labels and not all(images.labelled for images in (*dealt.train, *(dealt.holdout or ()))):
        raise _unlabelled(name, " labelled=1 trains on those that have one.")
    data = without_unseen(data, dealt.withheld)
    # The backbone is built first, so that all methods with one seed start from the same one.
    with seeding.seeded(seeding.derive(settings["seed"], "initial weights")):
        backbone = parts.build_backbone(settings, data.train.subset(seen_indices(data, dealt.withheld)))
        model = parts.instantiate(
            settings,
            "model",
            backbone=lambda: backbone,
            classes=lambda: len(data.classes),
            augment=lambda: parts.build_augment(settings),
            optimizer=lambda: parts.build_optimizer(settings),
        )
    report, wanted = [*data.report, *dealt.notes], settings["knn"]["enabled"]
    report += parts.recipe_notes(settings, model)
    if isinstance(dealt.test, dict) and (
        untested := sorted({*map(str, data.sites or ())} - dealt.test.keys() - {*(dealt.withheld or ())})
    ):
        report.append(
            f"Warning: these sites have no test images, so they count in neither test/... nor the worst site's "
            f"score: {listed(untested)}"
        )
    if data.knn_bank is None and wanted:
        raise SetupError("knn.enabled=true needs labels. Name a labelled set with data.labelled_root.")
    if data.knn_bank is None and wanted is None and not uses_labels:
        report.append("Without labelled test images there is no kNN score. data.labelled_root can name some.")
    with_knn = data.knn_bank is not None and (not uses_labels if wanted is None else wanted)
    return Clients(
        model=model,
        train=dealt.train,
        test=data.test if uses_labels else None,
        validation=dealt.holdout,
        knn=(data.knn_bank, data.knn_queries) if with_knn else None,
        source=data.fingerprint,
        report=report,
        record={**dealt.record(), "data": data.record},
        partition=dealt,
        site_test=dealt.test if (uses_labels or with_knn) and isinstance(dealt.test, dict) else None,
        unseen=dealt.unseen if uses_labels or with_knn else None,
        names=site_names(dealt),
        class_names=data.classes or None,
    )


def deal(settings: Settings, data: ImageData) -> Partition:
    section = settings["partition"]
    return partition(
        data,
        section["name"],
        clients=settings["clients"],
        seed=settings["seed"],
        labelled=settings.get("labelled"),
        personal=_is_personal(settings),
        **parts.arguments(section),
    )


def site_names(dealt: Partition) -> list[str] | None:
    """The clients' names, unless they are only their numbers."""
    return None if dealt.names == [str(number) for number in range(len(dealt.names))] else dealt.names


def _is_personal(settings: Settings) -> bool:
    """Whether unseen clients will adapt, and so cannot be scored on all their images."""
    rules = {f"rules=[{name}]": part for name, part in parts_of(settings, "rules").items()}
    rules["update"] = settings["update"]
    return "_target_" in settings.get("personal", {}) or any(
        builds(part, label, "flight.rules.personal.Personal") for label, part in rules.items()
    )


def _unlabelled(model: str, remedy: str) -> SetupError:
    return SetupError(
        f"model={model} needs a label for every training image, and some have none. "
        f"Sort them into class folders or label them in the manifest, or use a self-supervised model.{remedy}"
    )
