import json

import numpy as np
import pytest
from scipy.stats import t

from tests.benchmarks.client.virtual import precision_trials
from tokensweep.benchmarks.client.scrape import parse
from tokensweep.benchmarks.client.table import SCRAPES_FILE, Health, RequestRow, TableWriter
from tokensweep.benchmarks.metrics import validity
from tokensweep.benchmarks.metrics.metrics import distribution, measure
from tokensweep.benchmarks.metrics.server import observe, server_metrics
from tokensweep.benchmarks.metrics.steady import steady
from tokensweep.benchmarks.metrics.table import read_table
from tokensweep.errors import InputError
from tokensweep.store.evidence import Window

EPOCH = 1.8e9
AT_ONCE = {"ttft": 1.2, "output_tokens": 40, "asked_output_tokens": 40}


def row(start=0.0, ttft=0.2, e2el=1.2, **changes):
    times = {
        "start_s": start,
        "first_token_s": start + ttft,
        "last_token_s": start + e2el,
        "end_s": start + e2el,
    }
    fields = {"index": 0, "status": "completed", "input_tokens": 100, "asked_input_tokens": 100}
    fields |= {
        "output_tokens": 11,
        "asked_output_tokens": 11,
        "chunks": 11,
        "blank_chunks": 0,
        "text_bytes": 50,
    }
    return RequestRow(**{name: EPOCH + value for name, value in times.items()} | fields | changes)


@pytest.fixture
def table(tmp_path_factory):
    def write(*rows, gaps=(), **health):
        folder = tmp_path_factory.mktemp("table")
        with TableWriter(folder) as writer:
            for each in rows:
                writer.add(each, gaps)
            calm = {
                "wall_s": 10,
                "cpu_s": 1,
                "longest_stall_s": 0,
                "clock_step_s": 0,
                "kernel_stamp_share": 1,
            }
            writer.add_health(Health(measured=True, **calm | health))
        return read_table(folder)

    return write


def test_figures_by_hand(table):
    rows = [row(), row(1.2, 0.4, 2.8, cached_tokens=50), row(-9, warmup=True)]
    result = measure(table(*rows), {"prefill": 1, "decode": 4}, concurrency=1, slo={"ttft_ms": 300})
    figures = (result.duration_s, result.ttft_ms.mean, result.tpot_ms.mean, result.e2el_ms.p90)
    assert figures == pytest.approx((4, 300, 170, 2640), rel=1e-5)
    assert result.tokens_per_s_per_user.mean == pytest.approx(1000 / 170, rel=1e-5)
    per_gpu = [getattr(result, f"{name}_tokens_per_s_per_gpu") for name in ("input", "output", "total")]
    assert per_gpu == pytest.approx([50, 5.5 / 4, 55.5 / 5])
    assert (result.goodput_requests_per_s, result.cached_token_share) == (0.25, 0.25)
    assert np.mean(result.timeline.output_tokens_per_s) == pytest.approx(result.output_tokens_per_s, rel=1e-3)
    assert result.achieved_concurrency == pytest.approx(1)


def test_what_was_not_measured_is_none(table):
    result = measure(table(row(output_tokens=1), row(input_tokens=None, output_tokens=1)), {})
    unmeasured = (
        result.tokens.input,
        result.tpot_ms.mean,
        result.itl_ms.p50,
        result.output_tokens_per_s_per_gpu,
    )
    assert unmeasured == (None,) * 4
    assert measure(table(), {}).output_tokens_per_s is None


def test_a_failed_request_never_improves_a_figure(table):
    alone = measure(table(row(), gaps=[0.1]), {})
    both = measure(table(row(), row(1, 0.01, 1, status="failed"), row(status="cancelled"), gaps=[0.1]), {})
    assert (both.ttft_ms, both.itl_ms, both.tokens) == (alone.ttft_ms, alone.itl_ms, alone.tokens)
    assert both.output_tokens_per_s < alone.output_tokens_per_s
    assert (both.requests.sent, both.requests.failed, both.requests.cancelled) == (3, 1, 1)


def test_gaps_are_pooled_so_that_a_stall_shows(table):
    gaps = [0.01] * 50 + [2.5]
    itl = measure(table(row(), row(), gaps=gaps), {}).itl_ms
    expected = np.array(gaps * 2) * 1e3
    assert (itl.mean, itl.std) == pytest.approx((expected.mean(), expected.std()))
    assert [itl.p50, itl.p99] == pytest.approx(np.percentile(expected, [50, 99]))


@pytest.mark.parametrize(("count", "name"), [(64, "p90"), (662, "p99")])
def test_a_thin_percentile_is_marked(count, name):
    values = np.random.default_rng(0).random(count)
    assert name in distribution(values[1:]).thin
    assert name not in distribution(values).thin
    assert distribution(values).p90 == pytest.approx(np.percentile(values, 90))


def test_the_steady_state_leaves_out_ramp_and_drain(table):
    rows = [row(stream * 0.3 + turn * 1.2 - turn * 1e-4) for stream in range(4) for turn in range(10)]
    result = measure(table(*rows), {}, concurrency=4)
    assert result.steady_output_tokens_per_s == pytest.approx(4 * 11 / 1.2, rel=1e-3)
    assert result.output_tokens_per_s < 0.95 * result.steady_output_tokens_per_s
    assert result.throughput_error_share == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("rounds", [6, 11])
def test_the_interval_is_students(rounds):
    found = steady(np.random.default_rng(0).uniform(1, 2, rounds).cumsum(), np.arange(rounds))
    assert found.margin_share / found.error_share == pytest.approx(t.ppf(0.975, rounds - 2), rel=1e-3)


def test_stopping_on_precision_halves_the_window_and_holds_the_truth():
    used, held = precision_trials(100)
    assert used <= 0.5
    assert held >= 0.9


def findings(table):
    rules = [validity.no_tokens, validity.missing_counts, validity.impossible_counts, validity.unseen_tokens]
    rules += [validity.short_replies, validity.client_bottleneck, validity.clock_step, validity.buffered]
    rules += [validity.ssh_tunnel]
    found = [rule(table) for rule in rules] + [validity.prompt_lengths(table, 8)]
    return {finding.reason for finding in found if finding}


@pytest.mark.parametrize(
    ("changes", "health", "reason"),
    [
        ({}, {}, None),
        ({"text_bytes": 0, "blank_chunks": 11}, {}, "no_tokens"),
        ({"output_tokens": None}, {}, "token_counts_missing"),
        ({"output_tokens": 12}, {}, "token_counts_impossible"),
        ({"cached_tokens": 101}, {}, "token_counts_impossible"),
        ({"chunks": 50}, {}, "token_counts_impossible"),
        ({"chunks": 1, "text_bytes": 4}, {}, "token_counts_impossible"),
        ({"output_tokens": 10}, {}, "short_replies"),
        ({"input_tokens": 64}, {}, "prompt_length_mismatch"),
        (AT_ONCE, {}, "stream_buffered"),
        (AT_ONCE | {"first_byte_s": EPOCH}, {}, None),
        ({"ttft": 1.2}, {}, None),
        ({"ttft_doubt_s": 0.1}, {}, "client_bottleneck"),
        ({"lag_s": 0.3}, {}, "client_bottleneck"),
        ({}, {"cpu_s": 9.9}, "client_bottleneck"),
        ({}, {"clock_step_s": 0.1}, "clock_stepped"),
        ({"ttft": 0.7}, {"ssh_tunnel": True}, "ssh_tunnel"),
        ({"ttft": 0.9}, {"ssh_tunnel": True}, None),
    ],
)
def test_validity(table, changes, health, reason):
    assert findings(table(*(row(1.2 * turn, **changes) for turn in range(10)), **health)) == {reason} - {None}


def test_a_pool_limit_does_not_pass_for_the_concurrency(table):
    pool_of_two = table(*(row(1.2 * (turn // 2)) for turn in range(20)))
    assert validity.concurrency_reached(pool_of_two, 2) is None
    assert "2.0 of 4" in validity.concurrency_reached(pool_of_two, 4).message
    assert "cannot fill" in validity.concurrency_reached(pool_of_two, 21).message


def test_a_newer_or_damaged_table_is_refused(tmp_path):
    with TableWriter(tmp_path) as writer:
        writer.add(row(), [0.1, 0.1])
    (tmp_path / "gaps-0.u32").write_bytes(b"")
    with pytest.raises(ValueError, match="buffer"):
        read_table(tmp_path)
    (tmp_path / "table.json").write_text('{"schema_version": 99}')
    with pytest.raises(InputError, match="newer"):
        read_table(tmp_path)


def scraped(folder, *pages):
    lines = [json.dumps({"time_s": at, "source": 0, "values": parse(page)}) for at, page in enumerate(pages)]
    (folder / SCRAPES_FILE).write_text("\n".join(lines))
    return server_metrics(observe(folder, Window(0.5, len(pages) - 1.5)))


def vllm_page(hits, queries, use):
    names = {
        "prefix_cache_hits_total": hits,
        "prefix_cache_queries_total": queries,
        "kv_cache_usage_perc": use,
    }
    names |= {"num_preemptions_total": hits}
    return "".join(f'vllm:{name}{{engine="{n}"}} {value}\n' for name, value in names.items() for n in (0, 1))


def test_server_metrics_cover_only_the_window(tmp_path):
    pages = [
        vllm_page(90, 100, 0.9),
        vllm_page(92, 120, 0.2),
        vllm_page(94, 140, 0.4),
        vllm_page(100, 200, 0),
    ]
    found = scraped(tmp_path, *pages)
    assert (found.cache_hit_share, found.kv_use_peak_share, found.preemptions) == (0.1, 0.4, 20)
    assert scraped(tmp_path, *reversed(pages)).cache_hit_share is None


def test_real_metrics_pages(field_data):
    assert (
        parse((field_data / "streams/vllm/metrics.body").read_text())["vllm:prefix_cache_queries_total"]
        == 126
    )
    assert (
        parse((field_data / "streams/xllamacpp/metrics.body").read_text())["llamacpp:prompt_tokens_total"]
        == 122
    )


def test_counters_of_alternating_replicas_are_not_used(tmp_path):
    pages = [vllm_page(hits, 2 * hits, 0) for hits in (10, 900, 20, 910)]
    assert scraped(tmp_path, *pages).cache_hit_share is None


def test_a_failed_request_is_the_slowest_and_no_goodput(table):
    good = [row(n, ttft=(n + 1) / 1000) for n in range(200)]
    result = measure(table(*good, *[row(status="failed")] * 10, gaps=[0.1]), {}, slo={"ttft_ms": 1e6})
    ttft = result.with_failures["ttft_ms"]
    assert (ttft.count, ttft.p50, ttft.p90) == pytest.approx((210, 105.5, 189.1), rel=1e-4)
    assert len(result.with_failures) == 6
    assert {(found.p99, found.mean) for found in result.with_failures.values()} == {(None, None)}
    assert result.with_failures["tokens_per_s_per_user"].p50 < result.tokens_per_s_per_user.p50
    assert result.goodput_requests_per_s == pytest.approx(200 / result.duration_s)
    assert measure(table(*good), {}).with_failures == {}
    assert measure(table(*good), {}, unlisted_failures=10).with_failures["ttft_ms"] == ttft
