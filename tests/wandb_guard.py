"""Keeps W&B offline in every test.

Online, W&B's background process may ask a cloud's metadata address about the machine, whatever server or proxy it has
been given. So a stand-in server on loopback is not enough: the calls that go online must not be made at all.
"""

import functools
import os
import sys
from importlib.machinery import PathFinder

import pytest


def install():
    # The guard does not reach a test's child processes. They have no login, so flight keeps them offline.
    os.environ["NETRC"] = os.devnull
    for name in ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE"):
        os.environ.pop(name, None)
    if "wandb" in sys.modules:
        guard(sys.modules["wandb"])
    else:
        sys.meta_path.insert(0, _GuardOnImport())


def guard(wandb):
    """`pytest.fail` raises no `Exception`, so flight cannot take it for a failure of W&B and go on."""
    real_init = wandb.init

    @functools.wraps(real_init)
    def init(**options):
        settings = options.get("settings") or {}
        given = (
            settings if isinstance(settings, dict) else settings.model_dump(include=settings.model_fields_set)
        )
        mode = options.get("mode") or given.get("mode") or wandb.sdk.wandb_setup.singleton().settings.mode
        if mode not in ("offline", "dryrun", "disabled"):
            refuse()
        return real_init(**options)

    wandb.init = init
    wandb.login = wandb.sweep = wandb.agent = wandb.Api.__init__ = refuse


def refuse(*_, **__):
    pytest.fail(
        "This call would take W&B online. Replace it in the test, as tests/tracking/wandb_double.py does."
    )


class _GuardOnImport:
    """Importing W&B takes seconds, which most tests need not spend."""

    def find_spec(self, name, path=None, target=None):
        if name != "wandb" or (spec := PathFinder.find_spec(name, path)) is None or spec.loader is None:
            return None
        load = spec.loader.exec_module

        def exec_module(module):
            load(module)
            guard(module)

        spec.loader.exec_module = exec_module
        return spec
