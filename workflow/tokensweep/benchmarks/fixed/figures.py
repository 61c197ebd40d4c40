"""From a fixed-length point's request table to its figures and its verdict."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from tokensweep.benchmarks.logs import figures as logged
from tokensweep.benchmarks.metrics import validity
from tokensweep.benchmarks.metrics.groups import by_group
from tokensweep.benchmarks.metrics.metrics import measure
from tokensweep.benchmarks.metrics.server import add_server_metrics
from tokensweep.benchmarks.metrics.table import Table, read_table
from tokensweep.benchmarks.registry import Figures
from tokensweep.store.evidence import simulated
from tokensweep.store.plan import Point, Server
from tokensweep.store.results.point import PointResult, Precision

_MOST_FAILED_SHARE = 0.05
_LEAST_PROMPT_SHARE = 0.95


class _Judged(Struct, frozen=True):
    """The part of `Fixed` that is read here. The whole model would add a third to the rule's time."""

    isl: int | None = None
    osl: int | None = None
    api: str | None = None
    batch: int = 1
    prompts: str | None = None
    mix: Any = None
    images: Any = None
    cancel: float | None = None
    precision: float | None = None
    ignore_eos: bool = True
    stream: bool = True
    slo: dict[str, float | None] | None = None


def _prompt_lengths(table: Table, spec: _Judged, evidence: Path) -> validity.Finding | None:
    images = bool(table.tags["images"])
    # A server's own default for a template, such as a date or a system prompt, may differ from the hub's.
    slack = 64 if spec.api == "chat" or images or (spec.prompts and not spec.api) else 8
    if spec.api == "rerank":  # Some servers count the query once, and some with each document.
        return validity.cut_prompts(table, slack * spec.batch, 0.8)
    if spec.prompts:
        return logged.cut_prompts(table, slack, evidence)
    if images:  # Only the server knows how many tokens one takes.
        wrong = None if simulated(evidence) else validity.ignored_images(table)
    else:
        wrong = validity.prompt_lengths(table, slack)
    return wrong or validity.cut_prompts(table, slack, _LEAST_PROMPT_SHARE)


def derive(point: Point, server: Server, evidence: Path) -> PointResult:
    spec, table = point.spec(_Judged), read_table(evidence, ("label", "images"))
    slo = {name: limit for name, limit in (spec.slo or {}).items() if limit}
    result = measure(table, server.gpus, concurrency=point.concurrency, rate=point.rate, slo=slo)
    seen = add_server_metrics(result, server, evidence, table)
    if not (generates := spec.api not in ("embeddings", "rerank")):
        result.inputs_per_s = result.requests_per_s and result.requests_per_s * spec.batch
    result.groups, result.left_out = by_group(table, result), logged.left_out(table, evidence)
    if asked := spec.precision:
        rate, margin = result.steady_output_tokens_per_s, result.steady_margin_share
        result.precision = Precision(asked_share=asked, reached=margin is not None and margin <= asked)
        if rate and margin is not None:
            result.precision.low_tokens_per_s = rate * (1 - margin)
            result.precision.high_tokens_per_s = rate * (1 + margin)
    return validity.judge(
        result,
        validity.failures(table, _MOST_FAILED_SHARE),
        validity.no_tokens(table),
        validity.missing_counts(table) if generates else None,
        validity.impossible_counts(table) or validity.unseen_tokens(table),
        validity.short_replies(table) if spec.ignore_eos else None,
        _prompt_lengths(table, spec, evidence),
        validity.foreign_traffic(table, seen),
        validity.concurrency_reached(table, point.concurrency) if point.concurrency else None,
        validity.buffered(table),
        validity.client_bottleneck(table),
        validity.ssh_tunnel(table),
        validity.clock_step(table),
    )


def rows(point: Point, server: Server, result: PointResult) -> list[Figures]:
    spec = point.spec(_Judged)
    # InferenceX has only streamed completions of one shape.
    known = (
        spec.stream
        and spec.api not in ("embeddings", "rerank")
        and not (spec.mix or spec.images or spec.cancel)
    )
    return [
        Figures(basis=logged.basis(result), scenario={"isl": spec.isl, "osl": spec.osl} if known else None)
    ]
