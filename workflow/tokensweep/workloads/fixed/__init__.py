"""The fixed-length workload, as a `kinds.Kind`."""

from pathlib import Path
from typing import TYPE_CHECKING

from tokensweep.measure import validity
from tokensweep.measure.metrics import measure
from tokensweep.measure.server import observe, server_metrics
from tokensweep.measure.table import read_table
from tokensweep.results.point import PointResult, Precision
from tokensweep.run.evidence import Window
from tokensweep.run.plan import Point, Server

if TYPE_CHECKING:
    from tokensweep.cache.store import Store
    from tokensweep.run.capture import Capture

_MOST_FAILED_SHARE = 0.05


# `prepare` and `capture` import their own modules: `derive` has half a second, and needs none of them.
def prepare(point: Point, server: Server, store: "Store", salt: str) -> dict[str, str]:
    from tokensweep.workloads.fixed.preparation import prepare_prompts

    return prepare_prompts(point, server, store) | {"salt": salt}


def capture(capture: "Capture") -> Window:
    from tokensweep.workloads.fixed.sending import send_load

    return send_load(capture)


def derive(point: Point, server: Server, evidence: Path) -> PointResult:
    spec, table = point.spec, read_table(evidence)
    slo = {name: limit for name, limit in (spec.get("slo") or {}).items() if limit}
    result = measure(table, server.gpus, concurrency=point.concurrency, slo=slo)
    if result.window:
        result.server_metrics = server_metrics(observe(evidence, result.window))
    if asked := spec.get("precision"):
        rate, margin = result.steady_output_tokens_per_s, result.steady_margin_share
        result.precision = Precision(asked_share=asked, reached=margin is not None and margin <= asked)
        if rate and margin is not None:
            result.precision.low_tokens_per_s = rate * (1 - margin)
            result.precision.high_tokens_per_s = rate * (1 + margin)
    return validity.judge(
        result,
        validity.failures(table, _MOST_FAILED_SHARE),
        validity.no_tokens(table),
        validity.missing_counts(table),
        validity.impossible_counts(table) or validity.unseen_tokens(table),
        validity.short_replies(table) if spec.get("ignore_eos", True) else None,
        # A server's own default for a template, such as a date or a system prompt, may differ from the hub's.
        validity.prompt_lengths(table, slack_tokens=64 if spec.get("api") == "chat" else 8),
        validity.concurrency_reached(table, point.concurrency) if point.concurrency else None,
        validity.buffered(table),
        validity.client_bottleneck(table),
        validity.clock_step(table),
    )
