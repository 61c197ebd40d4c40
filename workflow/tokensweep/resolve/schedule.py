"""Groups points into jobs: one boot for each server and repeat, split where the partition's limit demands."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tokensweep.errors import InputError
from tokensweep.run.plan import Plan, Point, Server

# Starting the job, checking its nodes, and tearing down.
_OVERHEAD_S = 300


class Booking(NamedTuple):
    name: str
    server: Server
    points: list[Point]
    seconds: float

    @property
    def gpu_hours(self) -> float:
        return self.server.total_gpus * self.seconds / 3600


def _split(server: Server, points: list[Point], site: dict[str, Any]) -> Iterator[tuple[list[Point], float]]:
    slurm = site["slurm"] or {}
    limit_s = 60 * (slurm.get("max_minutes") or float("inf"))
    fixed_s = min(server.boot_timeout_s * bool(server.processes) + _OVERHEAD_S, limit_s / 2)
    batch: list[Point] = []
    seconds = fixed_s
    for point in points:
        if point.shortest_s >= limit_s:
            raise InputError(
                f"{point.folder}: takes at least {point.shortest_s / 60:.0f} minutes, and the site's "
                f"`slurm.max_minutes` is {slurm['max_minutes']}. Shorten it, or use another partition."
            )
        if batch and seconds + point.estimate_s > limit_s:
            yield batch, seconds
            batch, seconds = [], fixed_s
        batch.append(point)
        seconds += point.estimate_s
    yield batch, min(seconds, limit_s)


def book(plan: Plan, points: Iterable[Point], earlier: Iterable[str] = ()) -> list[Booking]:
    """A job's name is `<server>-<n>`, and never one of the `earlier` jobs'."""
    last: dict[str, int] = {}
    for name in earlier:
        prefix, _, number = name.rpartition("-")
        last[prefix] = max(last.get(prefix, 0), int(number))
    groups: dict[tuple[int, str], list[Point]] = {}
    for point in points:
        if not point.unsupported:
            groups.setdefault((point.repeat, point.server), []).append(point)
    pools: dict[str | None, list[Booking]] = {}
    # Repeat by repeat, so that drift over the day does not line up with one server.
    for (_, fingerprint), group in sorted(groups.items(), key=lambda item: item[0][0]):
        server, prefix = plan.servers[fingerprint], fingerprint[:10]
        for batch, seconds in _split(server, group, plan.site_of(server)):
            last[prefix] = last.get(prefix, 0) + 1
            pools.setdefault(server.pool, []).append(
                Booking(f"{prefix}-{last[prefix]}", server, batch, seconds)
            )
    return [booking for turn in itertools.zip_longest(*pools.values()) for booking in turn if booking]
