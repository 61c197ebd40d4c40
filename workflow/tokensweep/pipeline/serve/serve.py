"""The `serve` rule. A failed point is a result; the job itself fails only when it was cut short."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from tokensweep import marks
from tokensweep.errors import Fault
from tokensweep.launch.registry import launcher_of
from tokensweep.launch.stopping import Stopping
from tokensweep.pipeline.serve.lines import brief, stamped
from tokensweep.pipeline.serve.session import Session
from tokensweep.pipeline.serve.timings import record_timings
from tokensweep.store import evidence
from tokensweep.store.inherited import THREAD_LIMITS
from tokensweep.store.jobs import Job, Journal
from tokensweep.store.plan import PlannedSearch, Point


def serve(job: Job, owner: int, run_search: Callable[[Session, PlannedSearch], None]) -> None:
    """`owner` is the Snakemake process that started this one. The job ends with it.

    `run_search` chooses the points of a search.
    """
    job_spec = job.job_spec()
    if job_spec.needless:
        job.marker.touch()
        return
    marks.claim(job.run.folder)
    for name in THREAD_LIMITS:
        os.environ.pop(name, None)

    launcher, log_file = launcher_of(job_spec.site), job.folder / "serve.log"

    def tell(lines: str, *, on_terminal: bool = True) -> None:
        with contextlib.suppress(OSError), log_file.open("a", encoding="utf-8") as log:
            log.write(lines)
            log.flush()
            sys.stderr.write(brief(lines, log_file) if on_terminal else lines)

    def say(text: str) -> None:
        tell(f"{stamped(text)}\n", on_terminal=not launcher.limits.cluster)

    with launcher.locked(job), contextlib.ExitStack() as afterwards:
        afterwards.callback(record_timings, job, job_spec)
        stopping = Stopping(owner)
        afterwards.enter_context(_logging_faults(log_file))
        try:
            code = launcher.dispatch(job, stopping, say, tell)
        except Fault as fault:
            job.fail(fault.reason, fault.message, _unsettled(job, job.journal(), job_spec.points))
            raise
        if code is None:
            _work(Session(job, job_spec, stopping, say), run_search)
        elif code:
            sys.exit(code)
    job.marker.touch()


@contextlib.contextmanager
def _logging_faults(log_file: Path) -> Iterator[None]:
    """The script prints the fault as it ends, which on a compute node nobody sees."""
    try:
        yield
    except Fault as fault:
        with contextlib.suppress(OSError), log_file.open("a", encoding="utf-8") as log:
            log.write(f"error: {fault}\n")
        raise


def _work(session: Session, run_search: Callable[[Session, PlannedSearch], None]) -> None:
    job_spec, journal = session.job_spec, session.journal
    try:
        session.open()
        if job_spec.manual:
            session.hold()
        elif job_spec.search:
            run_search(session, job_spec.search)
        else:
            for point in job_spec.points:
                session.measure(point)
    except Fault as fault:
        journal.add_failure(fault.reason, fault.message, _unsettled(session.job, journal, job_spec.points))
        raise
    finally:
        session.close()


def _unsettled(job: Job, journal: Journal, points: list[Point]) -> list[Point]:
    failed = {key for failure in journal.failures for key in failure.points}
    return [
        one for one in points if one.key not in failed and not _tried_by(job, one.folder, one.fingerprint)
    ]


def _tried_by(job: Job, folder: str, fingerprint: str) -> bool:
    with contextlib.suppress(OSError):
        found = evidence.attempts(job.run.folder / folder / "raw", fingerprint)
        return any(attempt.record and attempt.record.provenance.job == job.name for attempt in found)
    return False
