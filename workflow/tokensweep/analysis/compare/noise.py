"""How far a figure moves between boots when nothing has changed. All variances are of logarithms."""

import math
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from itertools import pairwise
from statistics import NormalDist, fmean, median
from typing import NamedTuple

from tokensweep.analysis.summarize.row import SummaryRow, grouped
from tokensweep.store.results.comparison import Estimate

ALPHA = 0.05
# A side. `repeats` allows no more either.
MOST_BOOTS = 100
# The stated default counts as this many degrees of freedom, so that three boots that happen to agree do not
# make a hairline interval.
_DEFAULT_WEIGHT = 2
# The median distance between two draws from a standard normal.
_MEDIAN_STEP = 0.9539
_LEAST_HISTORY = 3
# Ranks on CPUs wait for the scheduler. Six starts of two Gloo ranks scattered by 4 to 12%.
_CPU_RANKS_NOISE = 0.1
# These have no standard error of their own, and move with throughput.
_LIKE_THROUGHPUT = ("_per_gpu", "_token", "_tokens", "_per_s")
INVERSES = {
    "tokens_per_s_per_user_p50": "tpot_p50_ms",
    "dispatch_gb_per_s": "dispatch_p50_us",
    "combine_gb_per_s": "combine_p50_us",
}


class Sample(NamedTuple):
    """A figure at one point: its logarithm on each boot, and its variance within a boot."""

    logs: list[float]
    within: float
    boots: list[str]


class Scatter(NamedTuple):
    squares: float = 0
    freedom: float = 0


class Noise(NamedTuple):
    variance: float
    freedom: float
    source: str


@cache
def critical(tail: float, freedom: float) -> float:
    if freedom == math.inf:
        return -NormalDist().inv_cdf(tail)
    from scipy.special import stdtrit

    return -float(stdtrit(freedom, tail))


def assumed(row: SummaryRow, default: float) -> float:
    return max(default, _CPU_RANKS_NOISE) if row.kind == "collectives" and not row.gpus else default


def told_assumed(rows: Iterable[SummaryRow], default: float) -> str:
    shares = sorted({assumed(row, default) for row in rows} or {default})
    return " or ".join(f"{share * 100:g}%" for share in shares)


def _within(row: SummaryRow, column: str) -> float:
    error = INVERSES.get(column) or ("output_tokens_per_s" if column.endswith(_LIKE_THROUGHPUT) else column)
    return row.error_shares.get(error, 0) ** 2


def _boot(row: SummaryRow) -> str:
    return row.boot or f"{row.recipe}/{row.repeat}"


def sample(rows: Iterable[SummaryRow], column: str) -> Sample:
    """Two captures on one boot are one sample."""
    measured = [row for row in rows if getattr(row, column)]
    boots = grouped(measured, _boot)
    return Sample(
        [fmean([math.log(getattr(row, column)) for row in boot]) for boot in boots.values()],
        fmean([_within(row, column) for row in measured] or [0]),
        list(boots),
    )


def among_repeats(*samples: Sample) -> Scatter:
    means = [(s.logs, fmean(s.logs)) for s in samples if s.logs]
    squares = sum((value - mean) ** 2 for logs, mean in means for value in logs)
    return Scatter(squares, sum(len(logs) - 1 for logs, _ in means))


def among_runs(history: Sample) -> Scatter:
    """From the median step between one run and the next, which a real change now and then does not move."""
    if len(history.logs) < _LEAST_HISTORY:
        return Scatter()
    deviation = median(abs(after - before) for before, after in pairwise(history.logs)) / _MEDIAN_STEP
    # A median uses its data about half as well as a mean.
    freedom = (len(history.logs) - 1) / 2
    return Scatter(deviation**2 * freedom, freedom)


def curve_noise(scatters: Sequence[Scatter], points_per_boot: float, default: float, source: str) -> Noise:
    """Pools a curve's points. Those that share a boot share its luck, and together weigh as one."""
    squares, freedom = sum(s.squares for s in scatters), sum(s.freedom for s in scatters)
    if not freedom:
        return Noise(default**2, math.inf, "default")
    weight = freedom / points_per_boot
    variance = (squares / freedom * weight + default**2 * _DEFAULT_WEIGHT) / (weight + _DEFAULT_WEIGHT)
    return Noise(variance, freedom + _DEFAULT_WEIGHT, source)


def point_noise(curve: Noise, own: Scatter, within: float) -> Noise:
    """A point near saturation may scatter far more than its curve, and then answers for itself."""
    if own.freedom < 2:
        variance = max(curve.variance + within, own.squares / own.freedom if own.freedom else 0)
    else:
        variance = max(curve.variance, own.squares / own.freedom)
    return curve._replace(variance=variance)


@lru_cache(4096)
def _reach(own: Scatter, within: float, boots: int, default: float) -> float:
    noise = point_noise(curve_noise([own], 1, default, "repeats"), own, within)
    return math.exp(min(critical(ALPHA / 2, noise.freedom) * math.sqrt(noise.variance / boots), 50))


def estimate(rows: Sequence[SummaryRow], column: str, default: float) -> Estimate | None:
    """For error bars: one side's mean over its boots."""
    if not (values := [value for row in rows if (value := getattr(row, column))]):
        return None
    # A large report has tens of thousands of these, and most are of one boot.
    if len(rows) == 1:
        mean, reach = values[0], _reach(Scatter(), _within(rows[0], column), 1, assumed(rows[0], default))
    else:
        mean, found = fmean(values), sample(rows, column)
        reach = _reach(among_repeats(found), found.within, len(found.logs), assumed(rows[0], default))
    return Estimate(*(float(f"{value:.6g}") for value in (mean, mean / reach, mean * reach)))
