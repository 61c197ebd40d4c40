"""`tokensweep cancel`."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from tokensweep.run.layout import RESULTS, Run
from tokensweep.slurm import queue


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("run", nargs="?", default="main", metavar="RUN", help="a run's name or folder")
    parser.add_argument(
        "--timeout", type=float, default=180, metavar="S", help="how long to wait (default: 180)"
    )


def run(arguments: Namespace) -> int:
    # A CI clean-up step also runs after a sweep that never began.
    if not any(Run(folder).plan_file.is_file() for folder in (Path(arguments.run), RESULTS / arguments.run)):
        known = ", ".join(sorted(path.parent.name for path in RESULTS.glob("*/plan.json"))) or "none"
        print(f"No run named {arguments.run} has begun here, so it has no jobs. Runs here: {known}.")
        return 0
    found = Run.find(arguments.run)
    if not found.plan().site.get("slurm"):
        print(f"{found.folder} is not on a cluster. Its server ends with its Snakemake.")
        return 0
    if survivors := queue.cancel(found, arguments.timeout, print):
        print(f"error: still in the queue: {queue.describe(survivors)}", file=sys.stderr)
        return 1
    print(f"No job of {found.folder} is left in the queue.")
    return 0
