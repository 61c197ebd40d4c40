from pathlib import Path

from tokensweep.run.layout import Run
from tokensweep.sweep.entry import enter
from tokensweep.tuning.stage import conclude


def main(folder: str, name: str) -> None:
    run = Run(Path(folder))
    plan = run.plan()
    conclude(run, plan, next(search for search in plan.searches if search.folder == name))


enter(main)
