"""Why a replay is not to be trusted, and why a sound one is not comparable with the leaderboard."""

import numpy as np

from tokensweep.benchmarks.agentx.record import MOST_FAILED_SHARE, SILENCE_CAP_S, Replay
from tokensweep.benchmarks.agentx.spec import LEADERBOARD_CORPORA, AgentX
from tokensweep.benchmarks.client.refusals import is_overflow
from tokensweep.benchmarks.client.table import RequestRow
from tokensweep.benchmarks.metrics import validity
from tokensweep.benchmarks.metrics.server import Observed
from tokensweep.benchmarks.metrics.table import Table
from tokensweep.benchmarks.metrics.validity import Finding

_MOST_OVERFLOW_SHARE = 0.01
_LEAST_COVERAGE = 0.95
_LEADERBOARD_TRACES = 393
_HARMLESS_DELAY_S = 0.01
# A sample of the counters is stamped when it has been read, which may take this long.
_SAMPLE_DELAY_S = 1
# Shorter prompts are too much the chat template's to tell anything.
_TELLING_PROMPT_TOKENS = 2048
# No tokenizer is this much more compact than another.
_LEAST_SHARE = 0.2
_LEADERBOARD_SETTINGS = {
    "seed": "other_seed",
    "start_min": "other_start_ratios",
    "start_max": "other_start_ratios",
    "warmup": "other_warmup",
    "idle_cap": "other_idle_cap",
    "grace": "other_grace",
}


def coverage(table: Table, replay: Replay, duration_s: float) -> float | None:
    """How far into the window the last token of a completed request came."""
    if replay.start_s is None or not table.completed.any():
        return None
    return float(np.clip((table.good("end_s").max() - replay.start_s) / duration_s, 0, 1))


def _thin_coverage(covered: float | None, duration_s: float) -> Finding | None:
    # A short window may end in a silence that the schedule allows.
    if covered is None or covered >= _LEAST_COVERAGE or (1 - covered) * duration_s <= SILENCE_CAP_S + 1:
        return None
    return Finding("thin_coverage", f"No request completed after the first {covered:.0%} of the window.")


def _overflow(rows: list[RequestRow], replay: Replay) -> Finding | None:
    """In the warm-up too, where it ends a stream before the window can show that."""
    for warmup, stage, unlisted in ((False, "window", replay.unlisted_overflows), (True, "warm-up", 0)):
        ended = [row for row in rows if row.warmup == warmup and row.status != "cancelled"]
        overflows, total = unlisted + sum(is_overflow(row.message) for row in ended), unlisted + len(ended)
        if overflows > _MOST_OVERFLOW_SHARE * total:
            return Finding(
                "context_overflow",
                f"{overflows} of {total} requests in the {stage} overflowed the server's context. "
                "Raise that, or set `drop_traces_over`.",
            )
    return None


def _truncation(table: Table) -> Finding | None:
    """Any tokenizer counts about the same share of the recorded length in long prompts as in short ones."""
    asked = table.good("asked_input_tokens")
    telling = np.flatnonzero(asked >= _TELLING_PROMPT_TOKENS)
    shares = (table.good("input_tokens") / np.maximum(asked, 1))[telling[np.argsort(asked[telling])]]
    tenth = len(shares) // 10 + 1
    if len(shares) and (longest := shares[-tenth:].mean()) < max(0.8 * shares[:tenth].mean(), _LEAST_SHARE):
        problem = f"The server counted {longest:.0%} of the tokens of the longest prompts"
        return Finding("prompts_truncated", f"{problem}. Raise its context.")
    return None


def _cut_short(replay: Replay) -> Finding | None:
    if replay.stopped_early:
        return Finding("stopped_early", "The client gave up before the window's end.")
    if verdict := replay.submission:
        # An override only says that the run is not the leaderboard's.
        reasons = [reason for reason in verdict.reasons if reason != "unsafe_override"]
        if reasons or verdict.exit_code:
            said = ", ".join(reasons) or f"exit code {verdict.exit_code}"
            return Finding("rejected_by_client", f"agentx-harness rejected its own run: {said}.")
    return None


def foreign_traffic(table: Table, rows: list[RequestRow], seen: Observed, unrecorded: int) -> Finding | None:
    """The counters run from a sample before the window, and so hold the warm-up's last requests too."""
    late = [row for row in rows if row.warmup and row.end_s > seen.since_s - _SAMPLE_DELAY_S]
    unlisted: dict[str, float] = {}
    for side in ("input", "output"):
        largest = max((getattr(row, f"{side}_tokens") or 0 for row in rows), default=0)
        unlisted[side] = unrecorded * largest + sum(getattr(row, f"{side}_tokens") or largest for row in late)
    return validity.foreign_traffic(table, seen, unlisted)


def findings(table: Table, rows: list[RequestRow], replay: Replay, spec: AgentX) -> list[Finding | None]:
    delays_s = np.nan_to_num(table.good("lag_s")) + np.nan_to_num(table.good("ttft_doubt_s"))
    return [
        _overflow(rows, replay),
        validity.failures(table, MOST_FAILED_SHARE),
        validity.no_tokens(table),
        _thin_coverage(coverage(table, replay, spec.duration), spec.duration),
        _cut_short(replay),
        validity.missing_counts(table),
        validity.impossible_counts(table) or validity.unseen_tokens(table),
        validity.short_replies(table) if spec.extra_body.get("ignore_eos", True) else None,
        _truncation(table),
        validity.buffered(table),
        # That rule takes lag as a share of busy time, of which an idle lane has little.
        validity.client_bottleneck(table) if delays_s.sum() > _HARMLESS_DELAY_S * len(delays_s) else None,
        validity.ssh_tunnel(table),
        validity.clock_step(table),
    ]


def leaderboard_reasons(spec: AgentX, replay: Replay, *, valid: bool, simulated: bool) -> list[str]:
    default = {name: field.default for name, field in AgentX.model_fields.items()}
    listed, reference = spec.corpus in LEADERBOARD_CORPORA, spec.chosen_client == "reference"
    checks = [
        ("invalid_point", not valid),
        ("simulated_server", simulated),
        ("other_client", not reference),
        ("other_corpus", not listed),
        ("traces_left_out", listed and replay.corpus.played != _LEADERBOARD_TRACES),
        ("short_window", spec.duration < default["duration"]),
        ("long_window", spec.duration > default["duration"]),
        *((reason, getattr(spec, name) != default[name]) for name, reason in _LEADERBOARD_SETTINGS.items()),
        ("submission_not_valid", reference and not (replay.submission and replay.submission.valid)),
    ]
    return list(dict.fromkeys(reason for reason, applies in checks if applies))
