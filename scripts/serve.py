from pathlib import Path

from tokensweep.run.jobs import Job
from tokensweep.serve.stage import serve
from tokensweep.sweep.entry import enter


def main(order: str, owner: str) -> None:
    serve(Job.at(Path(order).parent), int(owner))


enter(main)
