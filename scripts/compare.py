from pathlib import Path

from tokensweep.compare.stage import compare
from tokensweep.run.layout import Run
from tokensweep.spec.verdict import Margins
from tokensweep.sweep.entry import enter


def main(run: str, margins: str, baseline: str = "") -> None:
    compare(Run(Path(run)), Path(baseline) if baseline else None, Margins.model_validate_json(margins))


enter(main)
