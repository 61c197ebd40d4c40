from pathlib import Path

from tokensweep.derive.outcomes import write_outcome
from tokensweep.run.layout import Run
from tokensweep.sweep.entry import enter


def main(run: str, point: str) -> None:
    write_outcome(Run(Path(run)), point)


enter(main)
