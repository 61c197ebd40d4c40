"""Rules that each find one reason not to trust a point. A workload chooses its own, and calls `judge`."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokensweep.benchmarks.metrics.metrics import in_flight, loaded_window, window_of
from tokensweep.benchmarks.metrics.server import Observed
from tokensweep.benchmarks.metrics.table import Table
from tokensweep.benchmarks.metrics.tpot import counted_tpot_ms
from tokensweep.store.results.point import Limit, PointResult

# Less lost time than this is one hiccup of the operating system, whatever its share of a tiny point.
_NOTICEABLE_S = 0.5
_CLOCK_STEP_S = 0.005
# Linux's delayed ACK. OpenSSH waits for it where there is no session: under `-N`, or on a jump host.
_TUNNEL_HOLD_S = 0.04
# A server that streams in batches may fit a shorter reply in one.
_TELLING_REPLY_TOKENS = 33
_MOST_FOREIGN_SHARE = 0.03
# What a router's health checks may take.
_PROBE_TOKENS = 64


class Finding(NamedTuple):
    reason: str
    message: str


def judge(result: PointResult, *findings: Finding | None) -> PointResult:
    found = [finding for finding in findings if finding]
    result.reasons = list(dict.fromkeys(finding.reason for finding in found))
    result.message = " ".join(finding.message for finding in found) or None
    if result.limit and result.reasons:
        slow = [one.message for one in findings if one and one.reason == "client_bottleneck"]
        why = slow or [f"The point is invalid ({', '.join(result.reasons)})."]
        result.limit = Limit(name="client" if slow else "unknown", evidence=why)
    return result


def commonest_error(table: Table) -> str:
    if not table.errors:
        return "none ended"
    code = table.errors.most_common(1)[0][0]
    return f"{table.messages[code].rstrip('.')} ({code})"


def failures(table: Table, most_share: float) -> Finding | None:
    failed = int(table.failed.sum())
    ended = failed + int(table.completed.sum())
    if failed <= most_share * ended:
        return None
    return Finding("too_many_failures", f"{failed} of {ended} requests failed: {commonest_error(table)}.")


def no_tokens(table: Table) -> Finding | None:
    if table.completed.any() and not (table.good("text_bytes") == 0).all():
        return None
    return Finding("no_tokens", "No reply brought any text from the server.")


def missing_counts(table: Table) -> Finding | None:
    if missing := int(np.isnan(table.good("input_tokens") + table.good("output_tokens")).sum()):
        remedy = "The server must honour `stream_options.include_usage`"
        return Finding("token_counts_missing", f"{missing} replies came without token counts. {remedy}.")
    return None


def impossible_counts(table: Table) -> Finding | None:
    read, written, cached = (table.good(f"{name}_tokens") for name in ("input", "output", "cached"))
    # A parser of tool calls or reasoning may make two chunks of one token.
    text_chunks = table.good("chunks") - table.good("blank_chunks")
    for wrong, what in (
        (written > table.good("asked_output_tokens"), "more output tokens than max_tokens"),
        ((written <= 0) | (text_chunks > 2 * written + 2), "fewer output tokens than it streamed"),
        (read <= 0, "no prompt tokens"),
        ((cached < 0) | (cached > read), "cached tokens that the prompt does not have"),
    ):
        if wrong.any():
            return Finding("token_counts_impossible", f"In {wrong.sum()} replies the server counted {what}.")
    return None


def unseen_tokens(table: Table) -> Finding | None:
    """A token is a byte at the least, and a chunk without text holds only a few."""
    counted = table.good("output_tokens").sum() - np.nansum(table.good("hidden_tokens"))
    size = table.good("text_bytes").sum()
    if counted > size + 8 * table.good("blank_chunks").sum() + 2 * table.completed.sum():
        return Finding(
            "token_counts_impossible", f"The server counted {counted:.0f} tokens in {size:.0f} bytes of text."
        )
    return None


def short_replies(table: Table, among: NDArray[np.bool_] | None = None) -> Finding | None:
    judged = table.completed if among is None else table.completed & among
    written, asked = (table.columns[name][judged] for name in ("output_tokens", "asked_output_tokens"))
    short = written < asked
    if short.sum() <= 0.05 * len(short) and (asked - written)[short].sum() <= 0.01 * np.nansum(asked):
        return None
    return Finding(
        "short_replies",
        f"{short.sum()} of {len(short)} replies fell short: {written[short].mean():.0f} tokens of "
        f"{asked[short].mean():.0f} on average. The server must honour `ignore_eos`, and have the context.",
    )


def buffered(table: Table) -> Finding | None:
    """A wait long enough to generate the whole reply, and then all of it faster than any model could."""
    ttft_ms, tokens = (table.good("first_token_s") - table.good("start_s")) * 1e3, table.good("output_tokens")
    # Whatever let the reply's head through long before its first token was not holding bytes back.
    flowed = (table.good("first_byte_s") - table.good("start_s")) * 1e3 < ttft_ms / 2
    waited = ttft_ms > np.maximum(100, tokens)
    telling = tokens >= _TELLING_REPLY_TOKENS
    held = telling & waited & ~flowed & (counted_tpot_ms(table) < 0.05)
    if held.sum() <= telling.sum() / 2:
        return None
    return Finding(
        "stream_buffered",
        f"{held.sum()} replies came all at once, so their TTFT and TPOT mean nothing. Turn off response "
        "buffering in the proxy or router.",
    )


def prompt_lengths(table: Table, slack_tokens: int) -> Finding | None:
    counted, asked = table.good("input_tokens"), table.good("asked_input_tokens")
    known = ~np.isnan(counted + asked)
    if not known.any() or np.abs(counted - asked)[known].mean() <= 0.02 * asked[known].mean() + slack_tokens:
        return None
    return Finding(
        "prompt_length_mismatch",
        f"The server counted {counted[known].mean():.0f} tokens in prompts of {asked[known].mean():.0f}. "
        "Check that the tokenizer is the served model's, and that the server does not truncate.",
    )


def cut_prompts(table: Table, slack_tokens: int, least_share: float) -> Finding | None:
    """Request by request, since a server cuts only the longest. It may add to a prompt, such as a schema."""
    counted, asked = table.good("input_tokens"), table.good("asked_input_tokens")
    if not (cut := counted < least_share * asked - slack_tokens).any():
        return None
    worst = np.argmax(np.where(cut, asked - counted, 0))
    return Finding(
        "prompt_length_mismatch",
        f"The server counted too few tokens in {cut.sum()} of {len(cut)} prompts, such as "
        f"{counted[worst]:.0f} in one of {asked[worst]:.0f}. Check that it does not truncate or ignore "
        "`tools`, and that the tokenizer is the served model's.",
    )


def ignored_images(table: Table) -> Finding | None:
    own = table.completed & table.tagged("images", True)
    if not (ignored := table.columns["input_tokens"][own] <= table.columns["asked_input_tokens"][own]).any():
        return None
    problem = f"The server counted no tokens for the images of {ignored.sum()} prompts"
    return Finding("prompt_length_mismatch", f"{problem}. Check that the model takes images.")


def foreign_traffic(
    table: Table, seen: Observed, unlisted: Mapping[str, float] | None = None
) -> Finding | None:
    """`unlisted` are the most `input` and `output` tokens of our requests that the table lacks."""
    for side in ("output", "input"):
        counted, asked = table.columns[f"{side}_tokens"], table.columns[f"asked_{side}_tokens"]
        if not table.completed.any() or np.isnan(counted[table.completed]).any():
            return None
        # The server may have worked on a request that did not complete, to its full length.
        most = np.fmax(asked[~table.completed], counted[table.completed].max()).sum()
        ours = counted[table.completed].sum() + most + (unlisted or {}).get(side, 0)
        theirs = seen.rises.get(f"{side}_tokens_total", 0)
        if theirs > (1 + _MOST_FOREIGN_SHARE) * ours + 2 * len(table) + _PROBE_TOKENS:
            return Finding(
                "foreign_traffic",
                f"The server counted {theirs:,.0f} {side} tokens in the window, and at most "
                f"{ours:,.0f} were this point's. Something else was using it. Measure it when it is idle.",
            )
    return None


def concurrency_reached(table: Table, concurrency: int) -> Finding | None:
    if table.completed.any() and len(table) < concurrency:
        problem = f"{len(table)} requests cannot fill {concurrency} streams. Raise `requests`."
        return Finding("concurrency_not_reached", problem)
    window = window_of(table)
    if not (window and table.completed.any() and window.end_s > window.start_s):
        return None
    loaded = loaded_window(table, window)
    achieved = in_flight(table, loaded.start_s, loaded.end_s)
    lost = 1 - achieved / concurrency
    if lost <= 0.1 or lost * (loaded.end_s - loaded.start_s) <= _NOTICEABLE_S:
        return None
    return Finding(
        "concurrency_not_reached",
        f"On average {achieved:.1f} of {concurrency} requests were in flight. The others were connecting, "
        "hung, or held back by the client or by `max_rate`.",
    )


def client_bottleneck(table: Table) -> Finding | None:
    doubt_s, lag_s = (np.nansum(table.good(name)) for name in ("ttft_doubt_s", "lag_s"))
    ttft_s, e2el_s = (
        np.nansum(table.good(f"{end}_token_s") - table.good("start_s")) for end in ("first", "last")
    )
    window = window_of(table)
    lag_share = lag_s / (lag_s + e2el_s) if e2el_s > 0 else 0
    if any(part.wall_s > 1 and part.cpu_s > 0.95 * part.wall_s for part in table.health):
        problem = "it used a whole core"
    elif doubt_s > max(0.05 * ttft_s, 0.002 * table.completed.sum(), _NOTICEABLE_S):
        problem = f"up to {min(1, doubt_s / ttft_s):.0%} of the TTFT is its own delay"
    elif window and lag_share > 0.05 and lag_share * (window.end_s - window.start_s) > _NOTICEABLE_S:
        problem = f"requests spent {lag_share:.0%} of their time waiting for it"
    else:
        return None
    return Finding(
        "client_bottleneck",
        f"The client, not the server, was the limit: {problem}. Give it more cores, or a node of its own.",
    )


def ssh_tunnel(table: Table) -> Finding | None:
    if not (any(part.ssh_tunnel for part in table.health) and table.completed.any()):
        return None
    waits_s = np.fmin(table.good("first_token_s"), table.good("end_s")) - table.good("start_s")
    if 0.05 * np.median(waits_s) >= _TUNNEL_HOLD_S:
        return None
    return Finding(
        "ssh_tunnel",
        f"The URL is an SSH tunnel, which can hold tokens back for {_TUNNEL_HOLD_S * 1e3:.0f} ms. Measure on "
        "the server's machine, or on one that reaches it directly.",
    )


def clock_step(table: Table) -> Finding | None:
    step_s = max((part.clock_step_s for part in table.health), default=0.0)
    if step_s <= _CLOCK_STEP_S:
        return None
    return Finding("clock_stepped", f"The client's clock was set by {step_s:.3f} s during the window.")
