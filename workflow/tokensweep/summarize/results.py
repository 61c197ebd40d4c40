"""A run's results as they stand now. Nothing here writes, so it is safe on a live run and on a baseline."""

from typing import NamedTuple

from tokensweep.derive.outcomes import current, outcome_of, power_of
from tokensweep.derive.standing import Ledger
from tokensweep.results.evaluation import EvalResult
from tokensweep.results.outcome import Outcome
from tokensweep.results.point import PointResult
from tokensweep.results.power import PowerResult
from tokensweep.run.layout import Run
from tokensweep.run.plan import Plan, Point
from tokensweep.source import code_digest


class Result(NamedTuple):
    point: Point
    outcome: Outcome
    power: PowerResult | None


def result_of(run: Run, plan: Plan, point: Point, ledger: Ledger, *, afresh: bool = False) -> Result:
    standing = ledger.standing(point)
    stamp, path = standing.stamp(point, code_digest()), run.result_file(point)
    outcome: Outcome | None = None
    power = None
    if not afresh and point.is_eval:
        outcome = current(path, EvalResult, stamp)
    elif not afresh:
        outcome, power = (
            current(path, PointResult, stamp),
            current(run.power_file(point), PowerResult, stamp),
        )
    outcome = outcome or outcome_of(plan, point, standing)
    if isinstance(outcome, PointResult):
        power = power or power_of(run, plan, point, outcome)
    return Result(point, outcome, power)


def results_of(run: Run, plan: Plan) -> list[Result]:
    ledger = Ledger(run)
    return [result_of(run, plan, point, ledger) for point in plan.points]
