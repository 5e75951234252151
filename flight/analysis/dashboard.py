"""A W&B workspace for flight's runs, written as code."""

from typing import Any

from flight.errors import SetupError

X_AXIS = "round"
# Section, then panel title, then the key that the panel plots.
SECTIONS = {
    "Learning": {
        "kNN accuracy (%)": "knn/top1",
        "Test accuracy (%)": "test/top1",
        "Validation accuracy (%)": "val/top1",
        "Worst client's validation accuracy (%)": "val/top1_worst",
        "Training loss": "train/loss",
        "Learning rate": "train/lr",
    },
    "Imbalanced classes": {
        "Balanced test accuracy (%)": "test/balanced_accuracy",
        "Macro F1 (%)": "test/macro_f1",
        "AUROC (%)": "test/auroc",
    },
    "Collapse": {
        "Spread of the features": "features/spread",
        "Effective rank of the features": "features/effective_rank",
        "Spread of the projections": "projection/spread",
        "Effective rank of the projections": "projection/effective_rank",
    },
    "Client divergence": {
        "Length of the clients' deltas": "update/norm",
        "Divergence from the global model": "update/divergence",
        "FedEMA's blend": "update/blend",
        "Penalty": "train/penalty",
    },
    "Sampling": {
        "Distinct clients": "sampling/distinct",
        "Classes in the cohort": "sampling/classes",
        "Variance of the aggregation weights": "sampling/weight_variance",
    },
    "Robust selection": {
        "Updates selected": "robust/selected_count",
        "Faulty updates selected": "robust/selected_faulty",
        "Updates rejected as not finite": "updates/rejected",
    },
    "Traffic and time": {
        "Bytes so far": "bytes/total",
        "Bytes sent to clients": "bytes/down",
        "Bytes sent by clients": "bytes/up",
        "Seconds per round": "time/round",
    },
}
PLOTTED_KEYS = (X_AXIS, *(key for panels in SECTIONS.values() for key in panels.values()))


def build_dashboard(project: str, name: str = "flight") -> Any:
    """Return a W&B workspace with panels for flight's metrics. It needs the extra `dashboard`.

    Each curve is the mean over one experiment's seeds, with their standard deviation.

    Args:
        project: The W&B project, as "entity/name".
        name: The name under which W&B lists the workspace.

    Returns:
        A `Workspace` of `wandb_workspaces`. Nothing is sent until you call its `save()`.
    """
    entity, _, title = project.partition("/")
    if not entity or not title or "/" in title:
        raise SetupError(f"project={project!r}: give the entity too, as in my-team/flight.")
    try:
        import wandb_workspaces.reports.v2 as reports
        import wandb_workspaces.workspaces as workspaces
    except ImportError as error:
        raise SetupError(
            "The dashboard needs wandb-workspaces. In flight's folder, run: pip install -e '.[dashboard]'"
        ) from error

    def panel(heading: str, key: str) -> Any:
        return reports.LinePlot(
            title=heading, x=X_AXIS, y=[key], groupby_aggfunc="mean", groupby_rangefunc="stddev"
        )

    return workspaces.Workspace(
        entity=entity,
        project=title,
        name=name,
        sections=[
            workspaces.Section(name=section, panels=[panel(*entry) for entry in panels.items()], is_open=True)
            for section, panels in SECTIONS.items()
        ],
        settings=workspaces.WorkspaceSettings(x_axis=X_AXIS, max_runs=50),
        runset_settings=workspaces.RunsetSettings(groupby=[workspaces.Metric("Group")]),
    )
