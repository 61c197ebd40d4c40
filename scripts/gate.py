import sys
from pathlib import Path

from tokensweep.compare.gate import problems
from tokensweep.run.layout import Run
from tokensweep.sweep.entry import enter
from tokensweep.tuning.gate import unfinished


def main(run: str, gate: str) -> None:
    if found := problems(Run(Path(run)), strict=gate == "strict") + unfinished(Run(Path(run))):
        sys.exit("\n".join(found[:10]))


enter(main)
