from pathlib import Path

from tokensweep.analysis.derive.outcomes import write_outcome
from tokensweep.garbage import collect_rarely
from tokensweep.pipeline.snakemake.entry import enter
from tokensweep.store.layout import Run


def main(run: str, point: str) -> None:
    collect_rarely()
    write_outcome(Run(Path(run)), point)


enter(main)
