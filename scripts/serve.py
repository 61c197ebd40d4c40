from pathlib import Path

from tokensweep.run.jobs import Job
from tokensweep.serve.stage import serve
from tokensweep.sweep.entry import enter
from tokensweep.tuning.job import conduct


def main(order: str, owner: str) -> None:
    serve(Job.at(Path(order).parent), int(owner), conduct)


enter(main)
