import sys
from pathlib import Path

from tokensweep.run.layout import Run
from tokensweep.sweep.entry import enter
from tokensweep.sweep.gate import objections


def main(run: str, gate: str) -> None:
    if found := objections(Run(Path(run)), gate):
        sys.exit("\n".join(found))


enter(main)
