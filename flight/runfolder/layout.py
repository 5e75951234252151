"""The names in a run folder, and the number of its format."""

from pathlib import Path

from flight.errors import SetupError

FORMAT = 1
CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
SUMMARY = "summary.json"
PARTITION = "partition.json"
SEEN = "seen.json"
EVALUATIONS = "evaluations.json"
CONFUSION = "confusion.json"
MODEL = "model.safetensors"
CLIENT_MODELS = "clients"
ENCODERS = "encoders"
PICTURES = "pictures"
CHECKPOINTS = "checkpoints"
INITIAL = "initial.safetensors"  # among the checkpoints
WANDB = "wandb"
WANDB_LINK = f"{WANDB}/link.json"
LOGGERS = "loggers.json"
LOCK = ".lock"
REPLACED = ".replaced"  # the run that is being overwritten, until the new one is under way
EVALUATIONS_LOCK = ".evaluations.lock"
PROTECTED = (
    MODEL,
    CLIENT_MODELS,
    ENCODERS,
    CHECKPOINTS,
    SUMMARY,
    PARTITION,
    SEEN,
    EVALUATIONS,
    CONFUSION,
)  # from an export


def weights_folder(folder: Path, round: int | None) -> Path:
    """Where clients' own models lie at the run's end, or their encoders of a saved `round`."""
    return folder / CLIENT_MODELS if round is None else folder / ENCODERS / f"round-{round:06d}"


def weights_path(folder: Path, round: int | None, client: int | None = None) -> Path:
    """The final model or the encoder of a saved `round`: the global one, or a client's."""
    if client is not None:
        return weights_folder(folder, round) / f"{client}.safetensors"
    return folder / MODEL if round is None else weights_folder(folder, round).with_suffix(".safetensors")


def picture_path(folder: Path, name: str, round: int) -> Path:
    return folder / PICTURES / name / f"{round}.png"


def pictures(folder: Path, round: int) -> list[Path]:
    return list(folder.glob(f"{PICTURES}/**/{round}.png"))


def client_files(folder: Path, round: int | None, clients: int | None) -> dict[int | None, Path]:
    """The file of each client, if they have models of their own. There may be a global one besides."""
    several = weights_folder(folder, round)
    found = {int(path.stem): path for path in several.glob("*.safetensors") if path.stem.isdecimal()}
    if found and (missing := sorted(set(range(clients or max(found) + 1)) - found.keys())):
        raise SetupError(f"{several} lacks the file of client {missing[0]}. Restore it.")
    return {client: found[client] for client in sorted(found)}


def encoder_files(folder: Path, round: int | None, clients: int | None) -> dict[int | None, Path]:
    """Under None the global file, or else that of each client, at the run's end or at a saved `round`."""
    if (single := weights_path(folder, round)).is_file():
        return {None: single}
    if found := client_files(folder, round, clients):
        return found
    if round is None:
        raise SetupError(f"{folder} has neither {MODEL} nor {CLIENT_MODELS}/. Restore its weights.")
    saved = sorted(int(path.stem.removeprefix("round-")) for path in folder.glob(f"{ENCODERS}/round-[0-9]*"))
    offer = (
        f"It has rounds {', '.join(map(str, saved))}." if saved else "Train with save.every=N to save some."
    )
    raise SetupError(f"{folder} saved no encoder at round {round}. {offer}")
