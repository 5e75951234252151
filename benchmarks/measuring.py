"""CPU time and peak memory. The second is read from Linux's /proc."""

import ctypes
import re
import statistics
import time
from pathlib import Path


def median_times(*works, repeats):
    """The median CPU seconds of each piece of work, over interleaved repeats."""
    times = [[] for _ in works]
    for _ in range(repeats):
        for work, own in zip(works, times, strict=True):
            start = time.process_time()
            work()
            own.append(time.process_time() - start)
    return [statistics.median(own) for own in times]


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def extra_megabytes(work):
    """How far resident memory rises during the work."""
    ctypes.CDLL(None).malloc_trim(0)  # freed memory that stayed resident would hide the rise
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    before = megabytes("VmRSS")
    work()
    return megabytes("VmHWM") - before
