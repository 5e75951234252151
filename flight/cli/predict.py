"""Write a table with a run's label and class probabilities for each image, or with an encoder's features.

flight predict runs/tuned new_images --out predictions.csv
"""

import argparse
from pathlib import Path

from flight.cli.train import add_config_dir


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="RUN", help="the folder of a finished run")
    add(
        "images",
        type=Path,
        metavar="IMAGES",
        help="a folder, searched to any depth; an image; or an .npz file",
    )
    add("--out", type=Path, default=Path("predictions.csv"), metavar="FILE", help="default: predictions.csv")
    add("--client", metavar="ID", help="an id or a site's name, where clients have models of their own")
    add("--batch-size", type=int, default=64, metavar="N", help="images at a time; default: 64")
    add("--accelerator", default="auto", help="auto, cpu, gpu, cuda or mps")
    add("--threads", type=int, metavar="N", help="default: as many as the run had")
    add("--skip-unreadable", action="store_true", help="leave broken images out instead of stopping")
    add("--overwrite", action="store_true", help="replace FILE if it is already there")
    add_config_dir(parser)


def run(args: argparse.Namespace) -> int:
    from flight.experiment.evaluation.predict import predictions, write_table
    from flight.experiment.evaluation.stored import StoredRun

    stored = StoredRun(args.folder, config_dirs=args.config_dir)
    batches = predictions(
        stored,
        args.images,
        args.client,
        args.batch_size,
        args.accelerator,
        args.threads,
        args.skip_unreadable,
    )
    print(f"Wrote {write_table(batches, args.out, args.overwrite)} rows to {args.out}")
    return 0
