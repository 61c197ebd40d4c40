import json
import re
from fnmatch import fnmatch
from itertools import pairwise
from operator import eq
from pathlib import Path

import pytest

from tests.benchmarks.client.servers import HEAD, scripted
from tests.benchmarks.replay.replays import measured, said, saved
from tests.sweeps import simulated
from tokensweep.benchmarks.logs import figures as logged
from tokensweep.benchmarks.logs.turns import Reading, Turns
from tokensweep.benchmarks.metrics.table import read_table, rows
from tokensweep.benchmarks.replay.figures import behind_the_log
from tokensweep.errors import InputError
from tokensweep.store.cache import hub
from tokensweep.store.results.point import PointResult, Requests

# A folder with no tokenizer in it.
EMPTY = Path(__file__).parents[2] / "released"
CALL = {"id": "c1", "type": "function", "function": {"name": "find", "arguments": '{"what": "x"}'}}
TOOLS = [{"type": "function", "function": {"name": "find", "parameters": {"type": "object"}}}]


def texts(request):
    """Without the marker."""
    return [re.sub(r"^[0-9a-f]{8}\n", "", message["content"]) for message in request["body"]["messages"]]


@pytest.mark.parametrize("workers", [1, 2])
def test_rows_are_due_at_their_own_times_over_the_speed(server, tmp_path, store, workers):
    stamps = ["2026-01-01T01:00:01.5+01:00", "2026-01-01T00:00:00Z", "2026-01-01T00:00:00.4Z"]
    log = saved(tmp_path, *({"timestamp": stamp, "prompt": "a b", "max_tokens": 2} for stamp in stamps))
    result, evidence = measured(server.url, tmp_path, store, "none", log=log, speed=10, workers=workers)
    starts = sorted(row.start_s for row in rows(evidence))
    assert [start - starts[0] for start in starts] == pytest.approx([0, 0.04, 0.15], abs=1e-5)
    received = sorted(request["received_s"] for request in server.seen())
    assert all(arrived >= start for arrived, start in zip(received, starts, strict=True))
    assert result.requests.completed == 3


def test_every_field_arrives_intact_and_figures_are_by_model_and_label(replay, tmp_path):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    history = [said([image, {"type": "text", "text": "é?"}]), {"role": "assistant", "tool_calls": [CALL]}]
    body = {
        "model": "lora",
        "messages": [*history, {"role": "tool", "tool_call_id": "c1", "content": "found"}],
        "tools": TOOLS,
        "response_format": {"type": "json_object"},
        "temperature": 0,
        "max_completion_tokens": 5,
    }
    other = {"messages": [said("Hi")], "output_length": 3, "team": "b"}
    log = saved(tmp_path, body | {"team": "a", "stream": False}, other, other)
    result, seen = replay(log=log, concurrency=1, verbatim=True, label="team")
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    assert seen[0]["body"] == body | streamed
    assert (
        seen[1]["body"]
        == {"model": "m", "messages": [said("Hi")], "max_tokens": 3, "ignore_eos": True} | streamed
    )
    counts = {name: group["completed_requests"] for name, group in result.groups.items()}
    assert counts == {"model=lora": 1, "model=m": 2, "label=a": 1, "label=b": 2}
    assert result.groups["label=b"]["output_tokens_per_s"] == pytest.approx(6 / result.duration_s)
    assert result.reasons == []


@pytest.mark.parametrize("history", ["recorded", "live"])
@pytest.mark.parametrize("shape", ["conversation", "whole requests"])
def test_a_turn_follows_its_reply_with_the_history_and_hits_only_its_own_cache(
    replay, tmp_path, history, shape
):
    talk = [said("Q1 " * 300), said("A1 a", "assistant"), said("Q2"), said("A2 a", "assistant"), said("Q3")]
    logged = [{"session_id": 7, "messages": talk[:end], "max_tokens": 2} for end in (1, 3, 5)]
    log = saved(tmp_path, *([{"conversation": talk, "max_tokens": 2}] if shape == "conversation" else logged))
    for _ in range(2):
        result, seen = replay(log=log, concurrency=1, history=history, think_time=0.03, warmup=1)
        replies = ["A1 a", "A2 a"] if history == "recorded" else [" tok tok"] * 2
        assert texts(seen[-1]) == ["Q1 " * 300, replies[0], "Q2", replies[1], "Q3"]
        assert all(b["received_s"] >= a["last_token_s"] + 0.03 for a, b in pairwise(seen[1:]))
        assert [request["cached_tokens"] > 300 for request in seen] == [False, False, True, True]
        assert result.reasons == []


def test_turns_that_only_add_get_the_live_reply_and_their_own_delay(replay, tmp_path):
    first = {"session_id": "a", "timestamp": 0, "input_length": 100, "output_length": 2}
    second = {"session_id": "a", "delay": 400, "text_input": "And?", "output_length": 1}
    _, (one, two) = replay(log=saved(tmp_path, first, second), speed=10)
    assert (one["prompt_tokens"], texts(two)) == (100, [*texts(one), " tok tok", "And?"])
    assert one["headers"]["x-session-id"] == two["headers"]["x-session-id"]
    assert two["received_s"] >= one["last_token_s"] + 0.04


def test_a_live_history_keeps_the_calls_that_later_messages_answer(replay, tmp_path):
    talk = [
        said("Q"),
        {"role": "assistant", "tool_calls": [CALL]},
        said("found", "tool"),
        said("A", "assistant"),
    ]
    _, seen = replay(
        log=saved(tmp_path, {"conversation": talk, "tools": TOOLS}), rate=50, history="live", verbatim=True
    )
    assert seen[1]["body"]["messages"] == talk[:3]
    assert "ignore_eos" not in seen[1]["body"]


def test_hash_ids_share_exactly_their_blocks(replay, tmp_path):
    ids = [[1, 2, 3], [1, 2, 4], [5, 2, 3]]
    log = saved(tmp_path, *({"input_length": 150, "output_length": 1, "hash_ids": own} for own in ids))
    _, seen = replay(log=log, concurrency=1, block_size=64, api="completions")
    first, *others = (request["body"]["prompt"].split() for request in seen)
    assert [list(map(eq, first, other)).index(False) for other in others] == [128, 0]
    assert {request["prompt_tokens"] for request in seen} == {150}


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"context_tokens": 4096}, "exceed the context"),
        ({"context_tokens": 4096, "tokenizer": EMPTY}, "the server refused as too long"),
        ({"context_tokens": 4096, "kind": "fixed", "requests": 3}, "exceed the context"),
    ],
)
def test_rows_over_the_context_are_left_out_and_counted(replay, tmp_path, keys, cause):
    log = saved(tmp_path, *({"prompt": " word" * size, "max_tokens": 2} for size in (9, 5000, 9, 5000, 9)))
    result, _ = replay(**{"prompts" if "kind" in keys else "log": log}, concurrency=1, **keys)
    assert (result.left_out, result.requests.completed, result.requests.failed) == ({cause: 2}, 3, 0)
    assert result.reasons == []


@pytest.mark.parametrize("unlimited", [-1, "-1"])
def test_a_limit_of_minus_one_is_no_limit(tmp_path, unlimited):
    log = saved(tmp_path, *({"prompt": "a", "max_tokens": limit} for limit in (unlimited, 7)))
    assert [(turn.limit, turn.fields) for turn in Turns([Path(log)], Reading())] == [(None, {}), (7, {})]


def test_sessions_that_fall_behind_their_log_did_not_hold_its_speed(server, tmp_path, store):
    turns = ({"timestamp": n, "session_id": "a", "text": "Hi", "max_tokens": 2} for n in range(20))
    # Its second turn alone is later than the whole log.
    log = saved(tmp_path, *(turn | {"delay": 1100 * (turn["timestamp"] == 1)} for turn in turns))
    result, evidence = measured(server.url, tmp_path, store, "none", log=log, slo={"ttft_ms": 1e6})
    assert (result.reasons, result.backlog.growing, result.goodput_requests_per_s) == ([], True, 0)
    assert result.backlog.offered_requests_per_s == pytest.approx(1000)
    assert behind_the_log(read_table(evidence), 15, 3600) is None


def test_a_server_that_refuses_many_rows_in_a_set_time_has_another_basis():
    def basis(refused):
        left_out = {"the server refused as too long": refused}
        return logged.basis(PointResult(requests=Requests(sent=1000), left_out=left_out), timed=True)

    assert basis(0) == basis(1) != basis(200) == basis(230)


def test_each_of_a_rows_turns_has_its_own_delay_and_length(tmp_path):
    turns = [{"text": "a", "output_length": 3}, {"text": "b", "delay": 1500}]
    log = saved(tmp_path, {"timestamp": 0, "output_length": 2, "turns": turns})
    first, second = Turns([Path(log)], Reading())
    assert [(one.prompt, one.output_tokens, one.time_s, one.think_s) for one in (first, second)] == [
        ("a", 3, 0, None),
        ("b", 2, None, 1.5),
    ]
    assert first.session == second.session
    assert second.adds


def test_a_spreadsheets_dates_are_not_replayed_as_milliseconds(tmp_path):
    log = saved(tmp_path, {"timestamp": 45246.760949, "prompt": "a"})
    with pytest.raises(InputError, match="a spreadsheet's date"):
        list(Turns([Path(log)], Reading()))


def test_a_log_goes_round_again_under_a_new_marker_until_requests_are_sent(replay, tmp_path):
    log = saved(tmp_path, {"turns": ["a", "b"], "max_tokens": 1})
    _, seen = replay(log=log, concurrency=1, requests=5)
    assert [len(texts(request)) for request in seen] == [1, 3, 1, 3, 1]
    assert len({request["body"]["messages"][0]["content"] for request in seen}) == 3


def test_a_failed_turn_ends_a_session_that_has_no_recorded_reply(tmp_path, store):
    sent = []

    def script(request):
        sent.append(len(request.body["messages"]))
        yield HEAD.replace(b"200 OK", b"500 No") + b"0\r\n\r\n"

    log = saved(tmp_path, {"turns": ["a", "b"]}, {"data": ["a", "reply", "b"], "max_tokens": 1})
    with scripted(script) as url, pytest.raises(Exception, match="No request succeeded"):
        measured(url, tmp_path, store, "none", log=log, concurrency=1)
    assert sent == [1, 1, 3]


@pytest.mark.parametrize(
    ("row", "keys", "words"),
    [
        ({"prompt": "a"}, {}, "log.jsonl:1: has no `timestamp`"),
        (
            {"input_length": 9, "output_length": 1},
            {"concurrency": 1, "tokenizer": EMPTY},
            "log.jsonl:1: .* needs the model's tokenizer",
        ),
        ({"prompt": "a", "n": 2}, {"concurrency": 1}, "1 rows that ask for several replies"),
        ({"prompt": "a"}, {"speed": 1, "rate": 1}, "only one of"),
    ],
)
def test_what_cannot_be_replayed_is_refused_before_sending(replay, tmp_path, row, keys, words):
    with pytest.raises(InputError, match=words):
        replay(log=saved(tmp_path, row), **keys)


def test_embeddings_are_measured_apart_from_a_logs_other_requests(tmp_path, store):
    def script(request):
        seen.append(request.body["input"])
        count = len(seen[-1]) if isinstance(seen[-1], list) else 1
        data = json.dumps({"data": [{"embedding": [0.5]}] * count, "usage": {"prompt_tokens": 7}}).encode()
        yield b"HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: %d\r\n\r\n%b" % (len(data), data)

    seen, bodies = [], [{"input": ["a", "b"]}, {"messages": [said("Hi")]}, {"input": "c"}]
    log = saved(tmp_path, *({"body": body} for body in bodies))
    with scripted(script) as url:
        result, _ = measured(
            url, tmp_path, store, "none", log=log, concurrency=1, verbatim=True, slo={"ttft_ms": 1}
        )
    assert result.goodput_requests_per_s is None
    assert (seen, result.left_out, result.reasons) == ([["a", "b"], "c"], {"are for another `api`": 1}, [])
    assert result.inputs_per_s == pytest.approx(3 / result.duration_s)


def test_a_search_climbs_speed_and_the_summary_has_the_groups(sweep):
    stamped = (
        {"timestamp": 400 * n, "prompt": "a b", "max_tokens": 5, "label": "=ab"[: 2 + n % 2]}
        for n in range(6)
    )
    saved(sweep.folder / "mine", *stamped)
    sweep.recipe(
        server=simulated("--max-batch", 1, "--step-ms", 40),
        workloads={"w": {"kind": "replay", "log": "log.jsonl", "speed": [1, 16]}},
        search={"slo": {"ttft_p90_ms": 500}, "resolution": 1},
        power="off",
    )
    assert "label==ab" in sweep.run()
    found = sweep.read("small/search.json")
    assert 1 <= found["passing"] < found["failing"] <= 2 * found["passing"]
    assert f"speed {found['passing']:g}" in found["headline"]
    assert {float(row["speed"]) for row in sweep.rows()} > {1, 16, 4}
    assert set(json.loads(sweep.rows()[0]["groups"])) == {"label==a", "label==ab"}


def test_a_data_set_on_the_hub_is_pinned_and_its_files_read_in_order(replay, monkeypatch):
    def download(repo, commit, repo_type, patterns, folder):
        assert (repo, repo_type) == ("org/talks", "dataset")
        (folder / "data").mkdir()
        for name in ("data/train-1.jsonl", "data/train-0.jsonl", "data/test-0.jsonl"):
            if any(fnmatch(name, pattern) for pattern in patterns):
                saved(folder, {"question": name, "answer": "one two"}, name=name)

    monkeypatch.setattr(hub, "resolve_revision", lambda repo, revision, kind: {"v2": "c" * 40}[revision])
    monkeypatch.setattr(hub, "download", download)
    result, seen = replay(log="hf://datasets/org/talks@v2/data/train-*", concurrency=1)
    assert [(*texts(request), request["output_tokens"]) for request in seen] == [
        ("data/train-0.jsonl", 2),
        ("data/train-1.jsonl", 2),
    ]
    assert result.details["replay"]["revision"] == "c" * 40
