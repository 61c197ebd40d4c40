from pathlib import Path

from tokensweep.analysis.compare.compare import compare
from tokensweep.garbage import collect_rarely
from tokensweep.pipeline.snakemake.entry import enter
from tokensweep.spec.verdict import Margins
from tokensweep.store.layout import Run


def main(run: str, margins: str, baseline: str = "") -> None:
    collect_rarely()
    compare(Run(Path(run)), Path(baseline) if baseline else None, Margins.model_validate_json(margins))


enter(main)
