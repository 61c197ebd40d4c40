"""A search inside its allocation."""

import contextlib
import time

from tokensweep.cache.store import Store
from tokensweep.files import write_json
from tokensweep.prepare.stage import fill
from tokensweep.run.jobs import Job
from tokensweep.run.layout import Run
from tokensweep.run.plan import Plan, Point, Search, Server
from tokensweep.run.trail import Trail, trail_file, trail_of
from tokensweep.serve.session import Session
from tokensweep.serve.stopping import Stop
from tokensweep.tuning.lab import Lab, Retrace
from tokensweep.tuning.readings import Unfinished

# Of the budget that is left, kept back for tearing down.
_RESERVE_SHARE, _MOST_RESERVE_S = 0.1, 30


def spent_gpu_hours(run: Run, trail: Trail) -> float:
    """A job that was killed is counted up to its last sign of life."""
    hours = 0.0
    for job in (Job(run, name) for name in trail.jobs):
        if (journal := job.journal()).spans:
            ended_s = journal.ended_s or job.heartbeat.stat().st_mtime
            hours += max(journal.gpus, 1) * (ended_s - journal.spans[0].started_s) / 3600
    return hours


def conduct(session: Session, search: Search) -> None:
    run, order = session.job.run, session.order
    trail, store, tried = trail_of(run.folder, search), Store(run.pins, order.site), set()
    trail.jobs = list(dict.fromkeys([*trail.jobs, session.job.name]))
    trail.finished, trail.exhausted_gpu_hours = False, None
    if search.budget_gpu_hours:
        left_s = (search.budget_gpu_hours - spent_gpu_hours(run, trail)) * 3600 / max(session.journal.gpus, 1)
        session.stopping.budget_ends_s = time.time() + left_s - min(_RESERVE_SHARE * left_s, _MOST_RESERVE_S)

    def save() -> None:
        trail.points = list(lab.points.values())
        trail.servers = {point.server: lab.space.servers[point.server] for point in trail.points}
        write_json(trail_file(run.folder, search), trail)

    def capture(point: Point, server: Server) -> bool:
        if point.key in tried:
            return False
        tried.add(point.key)
        save()
        session.stopping.check()
        fill(order, store, [point], [server])
        session.measure(point)
        return True

    try:
        while not trail.finished:
            lab = Lab(run, Plan(site_name="", site=order.site, source=order.source), search, capture)
            with contextlib.suppress(Retrace):
                lab.work()
                trail.finished = True
    except Unfinished as unfinished:
        session.say(f"The search cannot go on. {unfinished}")
    except Stop as stop:
        if stop.reason != "budget":
            raise
        session.say(stop.message)
        trail.exhausted_gpu_hours = search.budget_gpu_hours
    finally:
        save()
