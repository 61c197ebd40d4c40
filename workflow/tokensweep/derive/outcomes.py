"""The `measure`, `evaluate` and `power` rules. A bad result is written, never raised."""

import contextlib
from pathlib import Path
from typing import TypeVar

from tokensweep.derive.standing import NOT_ITS_FAULT, Ledger, Standing
from tokensweep.errors import Fault, InputError
from tokensweep.evals.answers import counts
from tokensweep.files import read_json, write_json
from tokensweep.kinds import kind
from tokensweep.power.point import derive_power
from tokensweep.results.evaluation import EvalResult
from tokensweep.results.outcome import Outcome
from tokensweep.results.point import PointResult
from tokensweep.results.power import PowerResult
from tokensweep.run.layout import Run
from tokensweep.run.plan import Plan, Point
from tokensweep.source import code_digest
from tokensweep.telemetry.policy import POWER_REQUIRED

T = TypeVar("T", bound=Outcome | PowerResult)


def _blank(point: Point) -> Outcome:
    return EvalResult() if point.is_eval else PointResult()


def _derived(plan: Plan, point: Point, evidence: Path) -> Outcome:
    result = _blank(point)
    try:
        return kind(point.kind).derive(point, plan.servers[point.server], evidence)
    except Fault as fault:
        result.reasons, result.message = [fault.reason], fault.message
    except (OSError, ValueError, InputError) as error:
        result.reasons = ["evidence_unreadable"]
        result.message = f"{evidence}: {error}. Delete the point's folder to measure it again."
    return result


def outcome_of(plan: Plan, point: Point, standing: Standing) -> Outcome:
    result = _blank(point)
    shown = standing.completed or (standing.attempts[-1] if standing.attempts else None)
    if point.unsupported:
        result.status, result.reasons, result.message = "unsupported", ["unsupported"], point.unsupported
    elif standing.completed:
        result = _derived(plan, point, standing.completed.folder)
        result.valid = not result.reasons
        result.status = "valid" if result.valid else "invalid"
    else:
        result.status = "missing" if standing.reason in NOT_ITS_FAULT else "failed"
        result.reasons, result.message = [str(standing.reason)], standing.message
        if shown and isinstance(result, EvalResult):
            result.counts = counts(shown.folder)
        elif shown and shown.record and shown.record.reason == POWER_REQUIRED:
            served = _derived(plan, point, shown.folder)
            result.reasons, result.message = served.reasons + result.reasons, served.message or result.message
    if shown and shown.record:
        result.evidence, result.provenance = f"raw/{shown.folder.name}", shown.record.provenance
    result.fingerprint = point.fingerprint
    result.attempts = len(standing.attempts)
    result.stamp = standing.stamp(point, code_digest())
    return result


def power_of(run: Run, plan: Plan, point: Point, result: PointResult) -> PowerResult:
    evidence = run.folder / point.folder / result.evidence if result.evidence else None
    power = derive_power(point, plan.servers[point.server], result, evidence)
    power.stamp = result.stamp
    return power


def _find(run: Run, folder: str) -> tuple[Plan, Point]:
    plan = run.plan()
    return plan, next(point for point in plan.points if point.folder == folder)


def write_outcome(run: Run, folder: str) -> None:
    plan, point = _find(run, folder)
    write_json(run.result_file(point), outcome_of(plan, point, Ledger(run).standing(point)))


def write_power(run: Run, folder: str) -> None:
    _write_power(run, *_find(run, folder))


def _write_power(run: Run, plan: Plan, point: Point) -> None:
    result = read_json(run.result_file(point), PointResult)
    write_json(run.power_file(point), power_of(run, plan, point, result))


def current(path: Path, kind: type[T], stamp: str) -> T | None:
    """The stored result, unless it is absent, damaged or stale."""
    with contextlib.suppress(FileNotFoundError, InputError):
        if (stored := read_json(path, kind)).stamp == stamp:
            return stored
    return None


def refresh(run: Run, plan: Plan) -> None:
    """Derives whatever is absent or stale, so that an old file is never reported as new."""
    ledger = Ledger(run)
    for point in plan.points:
        standing = ledger.standing(point)
        stamp = standing.stamp(point, code_digest())
        if not (kept := current(run.result_file(point), Outcome, stamp)):
            write_json(run.result_file(point), outcome_of(plan, point, standing))
        if not point.is_eval and not (kept and current(run.power_file(point), PowerResult, stamp)):
            _write_power(run, plan, point)
