"""Devices, precision, and the process-wide settings that a run's bits depend on."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch

from flight.core import seeding
from flight.errors import SetupError, check_choice, check_count

PRECISIONS = ("32-true", "bf16-mixed", "16-mixed")
_ALIASES = {"32": "32-true", "bf16": "bf16-mixed", "16": "16-mixed"}
# The parts of `torch.backends` that have an `fp32_precision`, from torch 2.9 on.
_OPERATIONS = ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn")


@dataclass(frozen=True)
class Hardware:
    accelerator: str
    threads: int
    deterministic: bool

    def __post_init__(self) -> None:
        check_choice("accelerator", self.accelerator, ("auto", "cpu", "gpu", "cuda", "mps"))
        check_count("threads", self.threads)

    def device(self, local_rank: int) -> torch.device:
        """The device of one worker. Workers take this machine's GPUs in turn."""
        if self.accelerator not in ("cpu", "mps") and torch.cuda.is_available():
            return torch.device("cuda", local_rank % torch.cuda.device_count())
        if self.accelerator in ("gpu", "mps") and torch.backends.mps.is_available():
            return torch.device("mps", 0)
        if self.accelerator in ("auto", "cpu"):
            return seeding.CPU
        raise SetupError(
            f"accelerator={self.accelerator}, but torch {torch.__version__} finds no such device. "
            "Check the driver and CUDA_VISIBLE_DEVICES, or use accelerator=cpu."
        )

    @contextmanager
    def applied(self, device: torch.device) -> Iterator[None]:
        """Fix the threads and the choice of kernels, and leave the caller's settings and generators as found."""
        cudnn = torch.backends.cudnn
        threads, kernels = torch.get_num_threads(), (cudnn.benchmark, cudnn.deterministic)
        memory: Any = torch.utils.deterministic
        cuda, fills = device.type == "cuda", memory.fill_uninitialized_memory
        strict = cuda and self.deterministic and not torch.are_deterministic_algorithms_enabled()
        torch.set_num_threads(self.threads)
        if cuda:
            torch.cuda.set_device(device)
            cudnn.benchmark, cudnn.deterministic = not self.deterministic, self.deterministic
        if strict:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True, warn_only=True)
            # It would fill every new tensor with NaN, which costs time and changes no correct result.
            memory.fill_uninitialized_memory = False
        try:
            with seeding.seeded(0, device):
                yield
        finally:
            torch.set_num_threads(threads)
            if cuda:
                cudnn.benchmark, cudnn.deterministic = kernels
            if strict:
                torch.use_deterministic_algorithms(False)
                memory.fill_uninitialized_memory = fills


def free_bytes(device: torch.device) -> int:
    """Of a GPU's memory, with what torch has set aside and does not use. Any other device counts as full."""
    if device.type != "cuda":
        return 0
    spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + spare


def numerics() -> dict[str, Any]:
    """The settings of torch that a user's script may have changed, and that every worker must share."""
    return {**_float32_settings(), "default_dtype": str(torch.get_default_dtype()).removeprefix("torch.")}


def _float32_settings() -> dict[str, Any]:
    """In torch's older terms, which every version and every stored run has, unless only the newer ones can tell."""
    newer = _OPERATIONS if hasattr(torch.backends, "fp32_precision") else ()
    precisions = {name: attrgetter(name)(torch.backends).fp32_precision for name in newer}
    if not {precisions.get("mkldnn.conv"), precisions.get("mkldnn.rnn")} & {"tf32", "bf16"}:
        with suppress(RuntimeError):  # each older getter raises if a newer setting contradicts it
            _ = torch.backends.cuda.matmul.allow_tf32
            return {
                "matmul_precision": torch.get_float32_matmul_precision(),
                "cudnn_tf32": torch.backends.cudnn.allow_tf32,
            }
    return {"fp32_precision": precisions}


def set_numerics(settings: dict[str, Any]) -> None:
    """Give a new process the settings that `numerics` found in another."""
    if "fp32_precision" in settings:
        for name, precision in settings["fp32_precision"].items():
            attrgetter(name)(torch.backends).fp32_precision = precision
    else:
        torch.set_float32_matmul_precision(settings["matmul_precision"])
        torch.backends.cudnn.allow_tf32 = settings["cudnn_tf32"]
    torch.set_default_dtype(getattr(torch, settings["default_dtype"]))


def choose_precision(precision: str | int, device: torch.device) -> str:
    """Lightning's name for a precision. Weights keep the module's own type under all of them."""
    name = _ALIASES.get(str(precision), str(precision))
    check_choice("precision", name, PRECISIONS)
    if name == "16-mixed" and device.type == "cpu":
        raise SetupError("precision=16-mixed needs a GPU. On a CPU use bf16-mixed or 32-true.")
    return name
