"""What an invocation has to do, and the `resolve` rule, which freezes that."""

import os
from pathlib import Path

import msgspec

from tokensweep.cache.pins import Pins
from tokensweep.derive.standing import Ledger
from tokensweep.errors import Fault, InputError
from tokensweep.files import fingerprint, write_json
from tokensweep.resolve.planner import make_plan
from tokensweep.resolve.schedule import book
from tokensweep.resolve.sites import check_runnable_from_here
from tokensweep.run.jobs import Job, Order, jobs_of
from tokensweep.run.layout import RESULTS, Run
from tokensweep.run.plan import Search
from tokensweep.run.trail import trail_of
from tokensweep.slurm.queue import record_intent
from tokensweep.source import source
from tokensweep.spec.settings import Settings


class Agenda:
    """The plan against the evidence, which is listed once."""

    def __init__(self, settings: Settings) -> None:
        self.run = run = Run(RESULTS / settings.run)
        self.plan = plan = make_plan([settings.recipes], settings.site, Pins(run.pins), settings)
        plan.purpose, plan.source = settings.purpose, source()
        if plan.todo:
            raise InputError("\n".join(plan.todo.values()) + "\nDo that, and remove the `todo` key.")
        for server in plan.servers.values():
            slurm = plan.site_of(server)["slurm"]
            if slurm and server.nodes > (slurm["max_nodes"] or server.nodes):
                recipe = next(
                    (point.recipe for point in plan.points if point.server == server.fingerprint), "tune"
                )
                raise InputError(
                    f"{recipe}: server: needs {server.nodes} nodes, and the site's "
                    f"`slurm.max_nodes` is {slurm['max_nodes']}. Raise that, or use fewer workers."
                )
        for name, site in {settings.site: plan.site, **plan.pools}.items():
            check_runnable_from_here(name, site)
        ledger = Ledger(run)
        self.standings = {point.folder: ledger.standing(point) for point in plan.points}
        self.bookings = book(
            plan,
            (point for point in plan.points if self.standings[point.folder].is_open(settings.max_attempts)),
            (job.name for job in jobs_of(run) if job.frozen_file.exists()),
            [search for search in plan.searches if _is_open(run, search)],
        )
        # Fixed in name, so that a change of plan does not by itself make every point's rules run.
        self.resolved = run.state / "resolved"
        declared = msgspec.json.encode(msgspec.structs.replace(plan, source=None)).decode()
        self.current = run.state / f"resolved-{fingerprint(declared)}.{fingerprint(plan.source)}"
        # Never the name of an earlier one, so that `resolve` runs whenever there is a job to freeze.
        jobs = fingerprint(
            [(booking.name, [point.key for point in booking.points]) for booking in self.bookings]
        )
        self.booked = run.state / f"resolved-{jobs}.{os.urandom(4).hex()}"

    def outputs(self) -> list[Path]:
        return [self.resolved, self.current, *[self.booked] * bool(self.bookings)]


def _is_open(run: Run, search: Search) -> bool:
    trail = trail_of(run.folder, search)
    deleted = trail.finished and not all((run.folder / point.folder).exists() for point in trail.points)
    return deleted or trail.is_open(search)


def resolve(settings: Settings, expected: list[Path]) -> None:
    agenda = Agenda(settings)
    run, plan = agenda.run, agenda.plan
    if [path.with_suffix("") for path in agenda.outputs()] != [path.with_suffix("") for path in expected]:
        raise Fault(
            "plan_changed", "The recipes or results changed while the sweep was starting. Run it again."
        )
    for marker in run.state.glob("resolved-*"):
        marker.unlink()
    write_json(run.plan_file, plan)
    for booking in agenda.bookings:
        order = Order(
            site=plan.site_of(booking.server),
            source=plan.source,
            servers={name: plan.servers[name] for name in booking.servers},
            search=booking.search,
            points=booking.points,
            purpose=plan.purpose,
            seconds=booking.seconds,
            slurm_conf=os.environ.get("SLURM_CONF"),
        )
        write_json((job := Job(run, booking.name)).frozen_file, order)
        if order.site["slurm"]:
            record_intent(job)
    for marker in expected:
        marker.touch()
