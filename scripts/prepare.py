import signal
from pathlib import Path

from tokensweep.prepare.stage import prepare
from tokensweep.run.jobs import Job
from tokensweep.sweep.entry import enter


def main(order: str) -> None:
    # As an exception, so that a download or an import that is under way is ended and its draft removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    prepare(Job.at(Path(order).parent))


enter(main)
