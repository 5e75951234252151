"""Runs the speed benchmarks and prints one table.

python benchmarks/speed.py [NAME...]
"""

import importlib
import sys

import torch

BENCHMARKS = ("rounds", "byol", "augmentation", "server", "knn", "start_up", "stacks", "gpu")

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(BENCHMARKS):
        sys.exit(f"Unknown: {', '.join(unknown)}. Choose from {', '.join(BENCHMARKS)}.")
    torch.set_num_threads(1)
    print("| Work | Measured | Benchmark |\n|---|---|---|")
    for name in sys.argv[1:] or BENCHMARKS:
        for row in importlib.import_module(name).measure():
            print(f"| {row['work']} | {row['measured']} | `{name}` |", flush=True)
