from pathlib import Path

from tokensweep.analysis.summarize.summarize import summarize
from tokensweep.garbage import collect_rarely
from tokensweep.pipeline.snakemake.entry import enter
from tokensweep.store.layout import Run


def main(run: str) -> None:
    collect_rarely()
    summarize(Run(Path(run)))


enter(main)
