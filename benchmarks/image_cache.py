"""Indexing and caching a folder of images against a tenth of it, and the second start.

python benchmarks/image_cache.py FOLDER
"""

import argparse
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from flight.data import load_images
from flight.data.sources.scan import scan


def measure(folder: Path, repeats: int = 3) -> list[dict[str, object]]:
    """Medians of interleaved repeats, imports left out. CPU time counts every decoding thread."""
    files = sorted(scan(folder).images)
    times: dict[str, list[tuple[float, float]]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        tenth, cache = Path(scratch, "tenth"), Path(scratch, "cache")
        for file in files[::10]:
            (tenth / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder / file, tenth / file)
        for _ in range(repeats):
            for name, root in (("tenth", tenth), ("whole", folder), ("again", folder)):
                cpu, wall = time.process_time(), time.perf_counter()
                load_images("folder", root=root, cache=cache)
                times[name].append((time.process_time() - cpu, time.perf_counter() - wall))
            shutil.rmtree(cache)
    cpus = {name: statistics.median(cpu for cpu, _ in pairs) for name, pairs in times.items()}
    walls = {name: statistics.median(wall for _, wall in pairs) for name, pairs in times.items()}
    spent = {name: f"{cpus[name]:.1f} s CPU, {walls[name]:.1f} s elapsed" for name in times}
    ratio = cpus["whole"] / cpus["tenth"]
    return [
        {
            "work": f"Indexing and caching {len(files):,} images against {len(files[::10]):,}",
            "measured": f"{ratio:.1f} times the CPU time ({spent['whole']} against {spent['tenth']})",
        },
        {
            "work": f"Second start on {len(files):,} images",
            "measured": spent["again"],
        },
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Time the image cache on a folder and on a tenth of it.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    for row in measure(arguments.folder, arguments.repeats):
        print("{work}: {measured}".format(**row))
