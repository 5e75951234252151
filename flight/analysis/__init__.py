"""Runs as pandas frames, tables and figures. Nothing here imports torch.

runs = read_runs("runs")
print(runs.table(columns="partition").latex())
runs.plot().savefig("curves.pdf")
"""

from flight.analysis.dashboard import build_dashboard
from flight.analysis.runs import Runs, read_runs
from flight.analysis.table import Table
from flight.analysis.wandb_project import read_wandb
from flight.errors.types import type_exports

__all__ = ["Runs", "Table", "build_dashboard", "read_runs", "read_wandb"]
type_exports(globals(), methods_of=(Runs, Table))
