"""What the user has told W&B itself: by `wandb login`, `wandb offline`, a WANDB_ variable or a call in Python."""

import os
import warnings
from typing import Any

from flight.errors import SetupError

MODES = ("auto", "online", "offline", "disabled")


def own_settings() -> Any:
    """W&B's settings. It reads its files and variables once, so what a notebook has changed since is added."""
    from wandb.errors import UsageError
    from wandb.sdk.wandb_setup import singleton  # `wandb.setup` would also start a process

    try:
        settings = singleton().settings.clone()
        settings.silent = True
        settings.update_from_system_settings()
        settings.update_from_env_vars(dict(os.environ))
        if settings.mode == "online":  # reading the files again must not undo a choice made by `wandb.setup`
            settings.mode = singleton().settings.mode
    except (UsageError, ValueError) as error:
        raise SetupError(
            f"W&B refuses one of its own settings. Correct that WANDB_ variable, or use wandb.mode=disabled. {error}"
        ) from error
    return settings


def choose_mode(asked: str) -> str:
    """Turn one of MODES into "online", "offline" or "disabled", without a prompt or a connection."""
    if asked == "disabled":
        return asked
    settings = own_settings()
    if asked == "auto" and settings.mode == "disabled":
        return "disabled"
    if asked == "offline" or (asked == "auto" and settings.mode in ("offline", "dryrun")):
        return "offline"

    from wandb.errors import AuthenticationError
    from wandb.sdk.lib.wbauth import authenticate_session

    problem = f"you are not logged in to {settings.base_url}"
    try:
        if authenticate_session(host=settings.base_url, source="flight", prompt=False, update_session=False):
            return "online"
    except AuthenticationError as error:
        problem = f"W&B cannot use the key that it found in your netrc file or environment ({error})"
        if asked == "auto":
            warnings.warn(f"Logging offline, as {problem}. To log online, run `wandb login`.", stacklevel=2)
    if asked == "online":
        raise SetupError(f"wandb.mode=online, but {problem}. Run `wandb login`, or use wandb.mode=offline.")
    return "offline"
