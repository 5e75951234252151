"""Lightning comes as two packages whose classes are unrelated: `lightning` and `pytorch_lightning`. Both work."""

import sys
from typing import Any

import lightning.pytorch


def lightning_of(thing: Any) -> Any:
    """The package from which a module, a data module or a callback derives, or the class of one."""
    kind = thing if isinstance(thing, type) else type(thing)
    older = sys.modules.get("pytorch_lightning")  # whoever uses it has imported it
    if older and issubclass(kind, older.LightningModule | older.LightningDataModule | older.Callback):
        return older
    return lightning.pytorch


def is_a(thing: Any, name: str) -> bool:
    """Whether it is an instance of either package's class of that name, such as "LightningModule"."""
    return isinstance(thing, getattr(lightning_of(thing), name))


def has_own(thing: Any, hook: str) -> bool:
    """Whether a module, a data module or a callback has its own version of one of Lightning's hooks."""
    base = next(name for name in ("LightningModule", "LightningDataModule", "Callback") if is_a(thing, name))
    method = getattr(thing, hook)
    return getattr(method, "__func__", method) is not getattr(getattr(lightning_of(thing), base), hook)


def is_trainer(thing: Any) -> bool:
    return isinstance(
        thing, lightning.pytorch.Trainer | sys.modules.get("pytorch_lightning", lightning.pytorch).Trainer
    )
