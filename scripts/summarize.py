from pathlib import Path

from tokensweep.derive.outcomes import refresh
from tokensweep.run.layout import Run
from tokensweep.summarize.stage import summarize
from tokensweep.sweep.entry import enter


def main(folder: str) -> None:
    run = Run(Path(folder))
    refresh(run, run.plan())
    summarize(run)


enter(main)
