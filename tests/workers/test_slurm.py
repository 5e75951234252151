import re
from pathlib import Path

import pytest

import flight

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("slurm_*.sh")), ids=lambda path: path.stem)
def test_srun_is_given_its_cores_and_leaves_no_rank_behind(script):
    text = script.read_text()
    (cores,), (srun,) = re.findall(r"#SBATCH --cpus-per-task=(\d+)", text), re.findall(r"(?m)^srun .*", text)
    assert f'--cpus-per-task="${{SLURM_CPUS_PER_TASK:-{cores}}}"' in srun
    assert ("--wait=" in srun) == ("#SBATCH --ntasks=1\n" not in text)


@pytest.mark.parametrize(
    "word", ["hydra/launcher=submitit_slurm", "+hydra.launcher.gpus=1", "hydra.run.dir=here"]
)
def test_hydras_launchers_point_to_job_arrays(word):
    with pytest.raises(flight.SetupError, match=r"does not apply.*--cell \$SLURM_ARRAY_TASK_ID"):
        flight.build([word])
