from pathlib import Path

from tokensweep.analysis.report.report import report
from tokensweep.garbage import collect_rarely
from tokensweep.pipeline.snakemake.entry import enter
from tokensweep.store.layout import Run


def main(run: str) -> None:
    collect_rarely()
    report(Run(Path(run)))


enter(main)
