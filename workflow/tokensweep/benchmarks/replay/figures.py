"""From a replay's request table to its figures and its verdict."""

import math
from pathlib import Path

from msgspec import Struct

from tokensweep.benchmarks.logs import figures as logged
from tokensweep.benchmarks.metrics import validity
from tokensweep.benchmarks.metrics.groups import TAGS, by_group
from tokensweep.benchmarks.metrics.metrics import measure
from tokensweep.benchmarks.metrics.server import add_server_metrics
from tokensweep.benchmarks.metrics.table import Table, read_table
from tokensweep.benchmarks.registry import Figures
from tokensweep.files import Stored, read_json
from tokensweep.store.plan import Point, Server
from tokensweep.store.results.point import Backlog, PointResult

PLAYED = "replay.json"
_MOST_FAILED_SHARE = 0.05
# A server's own default for a template, such as a date or a system prompt, may differ from the hub's.
_SLACK_TOKENS = 64
_LEAST_SENT_SHARE, _SLACK_S = 0.8, 1


class Played(Stored, kw_only=True):
    # The commit of a log on the hub.
    pin: str | None
    sessions: int | None
    offered_per_s: float | None
    single_turns: bool = True
    # Where every turn of its sessions has a time: how many were due within how many seconds.
    due: tuple[int, float] | None = None


class _Judged(Struct, frozen=True):
    duration: float | None = None
    slo: dict[str, float | None] | None = None


def behind_the_log(table: Table, turns: int, within_s: float) -> Backlog | None:
    """Turns wait for replies, so sessions meet any limit at any speed by sending less than the log has."""
    starts_s, waited_s = table.columns["start_s"], within_s + _SLACK_S
    sent = int((starts_s - starts_s.min(initial=math.inf) <= waited_s).sum())
    if sent + table.overflows >= _LEAST_SENT_SHARE * turns:
        return None
    offered, served = turns / within_s, sent / waited_s
    return Backlog(growing=True, offered_requests_per_s=offered, served_requests_per_s=served)


def derive(point: Point, server: Server, evidence: Path) -> PointResult:
    played = read_json(evidence / PLAYED, Played)
    table = read_table(evidence, tags=(*TAGS, "exact", "inputs"), without_overflows=True)
    slo = {name: limit for name, limit in (point.spec(_Judged).slo or {}).items() if limit}
    # Later turns wait for replies, so that conversations offer no set rate of requests.
    rate = played.offered_per_s if played.single_turns else None
    result = measure(table, server.gpus, concurrency=point.concurrency, rate=rate, slo=slo)
    seen = add_server_metrics(result, server, evidence, table)
    if played.due and (behind := behind_the_log(table, *played.due)):
        result.backlog, result.goodput_requests_per_s = behind, 0 if slo else None
    result.groups = by_group(table, result)
    result.left_out, result.details["replay"] = logged.left_out(table, evidence), {"revision": played.pin}
    inputs = sum(size * int(table.completed[places].sum()) for size, places in table.tags["inputs"].items())
    result.inputs_per_s = inputs / result.duration_s if inputs and result.duration_s else None
    if not result.ttft_ms.count and slo.keys() - {"e2el_ms"}:  # Nothing was streamed, so it is not known.
        result.goodput_requests_per_s = None
    reached = None
    if (streams := point.concurrency) and played.single_turns:
        reached = validity.concurrency_reached(table, streams)
    elif streams and played.sessions and played.sessions < streams:
        problem = f"{played.sessions} sessions cannot fill {streams} streams. Raise `requests`."
        reached = validity.Finding("concurrency_not_reached", problem)
    return validity.judge(
        result,
        validity.failures(table, _MOST_FAILED_SHARE),
        validity.no_tokens(table),
        None if table.tags["inputs"] else validity.missing_counts(table),
        validity.impossible_counts(table) or validity.unseen_tokens(table),
        validity.short_replies(table, table.tagged("exact", True)),
        logged.cut_prompts(table, _SLACK_TOKENS, evidence),
        validity.foreign_traffic(table, seen),
        reached,
        validity.buffered(table),
        validity.client_bottleneck(table),
        validity.ssh_tunnel(table),
        validity.clock_step(table),
    )


def rows(point: Point, server: Server, result: PointResult) -> list[Figures]:
    # The recipe may name a branch on the hub, which moves.
    return [
        Figures(
            basis={
                "log": result.details.get("replay", {}).get("revision"),
                **logged.basis(result, timed=bool(point.spec(_Judged).duration)),
            }
        )
    ]
