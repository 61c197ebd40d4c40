from pathlib import Path

from tokensweep.report.stage import report
from tokensweep.run.layout import Run
from tokensweep.sweep.entry import enter


def main(run: str) -> None:
    report(Run(Path(run)))


enter(main)
