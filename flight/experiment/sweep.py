"""The experiments of a sweep, each with a folder of its own."""

from collections.abc import Sequence

from flight.config.catalogue import Catalogue
from flight.config.compose import load_settings
from flight.config.naming import run_folder
from flight.config.overrides import expand
from flight.errors import SetupError
from flight.experiment.experiment import Experiment


def build_sweep(
    overrides: Sequence[str], config_dirs: Sequence[str], only: int | None
) -> dict[str, Experiment]:
    """Every cell, or `only` that one, by its label. All are checked before any trains."""
    catalogue, grid = Catalogue(config_dirs), expand(overrides)
    if only is not None and not 0 <= only < len(grid):
        raise SetupError(f"--cell {only}, but this sweep has cells 0 to {len(grid) - 1}.")
    swept = [key for key in grid[0] if any(cell[key] != grid[0][key] for cell in grid)]
    cells: dict[str, Experiment] = {}
    for index in range(len(grid)) if only is None else [only]:
        settings = load_settings(grid[index], catalogue)
        label = " ".join([f"cell {index}", *(f"{key}={grid[index][key]}" for key in swept)])
        folder = run_folder(settings, sweep=True)
        if twin := next((other for other, cell in cells.items() if cell.folder == folder), None):
            raise SetupError(
                f"{twin} and {label} are the same experiment, so they would share one folder. "
                "Sweep only settings that affect results, and give each of the others its own `output`."
            )
        cells[label] = Experiment(settings, folder)
    return cells
