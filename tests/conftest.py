import os
from pathlib import Path

import pytest

from tests import wandb_guard

os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    HF_HUB_OFFLINE="1",
    OMP_NUM_THREADS="1",
    MPLBACKEND="Agg",
)
wandb_guard.install()


@pytest.fixture(autouse=True, scope="session")
def private_caches(tmp_path_factory):
    """Keep tests out of the user's own caches."""
    for name in ("FLIGHT_CACHE", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        os.environ[name] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def real_data():
    """The folder named by FLIGHT_TEST_DATA, with cifar10-jpeg.tar.xz and text/."""
    folder = os.environ.get("FLIGHT_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("FLIGHT_TEST_DATA names no folder")
    return Path(folder)
