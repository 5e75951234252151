"""Clients that hold parts of one source of images and train one kind of model."""

from flight.core import seeding
from flight.core.contracts import traits
from flight.errors import SetupError
from flight.experiment import parts
from flight.experiment.clients import Clients
from flight.experiment.parts import Settings


def build_clients(settings: Settings) -> Clients:
    data = parts.build_data(settings)
    name = settings["model"]["name"]
    uses_labels = traits(parts.target(settings, "model")).uses_labels
    if uses_labels and not data.train.labelled:
        raise SetupError(
            f"model={name} needs a label for every training image, and some have none. "
            "Sort them into class folders or label them in the manifest, or use a self-supervised model."
        )
    dealt = parts.build_partition(settings, data)
    # The backbone is built first, so that all methods with one seed start from the same one.
    with seeding.seeded(seeding.derive(settings["seed"], "initial weights")):
        backbone = parts.build_backbone(settings, data.train)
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
    )
