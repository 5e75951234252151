"""How large a count may be, and whether something fits this machine. It imports no torch."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

from flight.errors import SetupError, check_count

MOST_ROUNDS = 10**8  # unless something may stop the run before
MODEL_COPIES = (
    4  # the least that training holds: the template, the module, its gradients and the weights sent
)
WORKER_BYTES = 200 * 2**20  # the least that a process with torch needs


def memory() -> int:
    """The bytes that this process could have at best."""
    try:
        import resource
    except ImportError:  # Windows
        return _installed()
    limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return min([_installed(), *(limit for limit in limits if limit != resource.RLIM_INFINITY)])


def _installed() -> int:
    if not hasattr(os, "sysconf"):  # Windows
        import psutil

        return int(psutil.virtual_memory().total)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def check_weights(setting: str, count: int) -> None:
    """Refuse, before they are made, so many 32-bit weights that training could not hold them."""
    if (needed := 4 * MODEL_COPIES * int(count)) > memory():
        raise SetupError(
            f"With {setting}, training needs over {needed / 1e9:,.0f} GB of memory, and there are "
            f"{memory() / 1e9:,.0f} GB. Use a smaller value."
        )


@contextmanager
def within_memory(label: str) -> Iterator[None]:
    """Blame a part's settings if it cannot be built for want of memory."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        signs = ("can't allocate memory", "size calculation overflowed")
        if isinstance(error, RuntimeError) and not any(sign in str(error) for sign in signs):
            raise
        raise SetupError(f"{label} does not fit in memory. Lower the sizes in its settings.") from error


def check_workers(workers: int) -> None:
    cores = os.cpu_count() or 1
    if workers > (most := max(1, min(max(16, 2 * cores), _installed() // WORKER_BYTES))):
        raise SetupError(
            f"workers={workers} would start as many processes on this machine, which has {cores} cores and "
            f"{_installed() / 1e9:.0f} GB of memory. Use {most} or fewer, or several machines with torchrun or srun."
        )


def check_threads(threads: int) -> None:
    """More than there are cores may be needed to repeat the bits of a larger machine."""
    check_count("threads", threads)
    cores = os.cpu_count() or 1
    if threads > (most := max(128, 2 * cores)):
        raise SetupError(f"threads={threads}, but this machine has {cores} cores. Use {most} or fewer.")


def check_rounds(rounds: int, may_stop: bool) -> None:
    check_count("rounds", rounds, least=0)
    if rounds > MOST_ROUNDS and not may_stop:
        raise SetupError(f"rounds={rounds} would never end. Use {MOST_ROUNDS:,} or fewer.")


def check_path(name: str, path: "str | os.PathLike[str]") -> None:
    """Refuse what the file system cannot even look up."""
    try:
        os.stat(path)
    except (OSError, ValueError) as error:
        if getattr(error, "errno", errno.ENAMETOOLONG) == errno.ENAMETOOLONG:
            raise SetupError(
                f"{name}={str(path)[:60]!r} is too long for a path, or holds a null character. Name another."
            ) from error
