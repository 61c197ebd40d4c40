"""From a row of any shape to the requests that it stands for."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from tokensweep.benchmarks.logs import values
from tokensweep.benchmarks.logs.columns import PROMPT_ROLES, keys_by_role, plain_name
from tokensweep.benchmarks.logs.conversations import (
    Message,
    alternating,
    exchanges,
    first_exchange,
    spoken,
    text_of,
)
from tokensweep.benchmarks.logs.documents import Cells, Documents
from tokensweep.benchmarks.logs.fields import (
    LIMITS,
    LOGGED_FIELDS,
    REQUEST_FIELDS,
    checked_fields,
    decoded,
    is_missing,
)
from tokensweep.errors import InputError

SHAPES = (
    'Write {"messages": [...]}, {"prompt": "..."}, ShareGPT\'s {"conversations": [...]} or '
    'Mooncake\'s {"input_length": ...}'
)
# Begins the name of a session that no other row can continue.
OF_ONE_ROW = "\0"
# What the known formats have beside their requests, which nobody expects to be sent.
_BOOKKEEPING = re.compile(
    r"id|customid|method|url|stream|streamoptions|totaltokens|logtype|elapsedtime|(parent)?chatid|type|turn"
)


class Reading(Struct, frozen=True, kw_only=True):
    """How a workload reads a file."""

    # As a list of prompts: one request for each row, with a set reply length, and no times or sessions.
    prompts_only: bool = False
    osl: int | None = None
    # The request fields that the workload sets itself.
    overridden: tuple[str, ...] = ()
    label: str | None = None
    block_size: int | None = None


class Turn(Struct, kw_only=True):
    place: str
    # None where the row gives only lengths.
    prompt: str | list[Message] | None = None
    # The row is a request to the completions API.
    completion: bool = False
    # In place of a prompt: the `input` to embed, or the `query` and the `documents` to rank.
    scored: dict[str, Any] = {}
    reply: Message | None = None
    fields: dict[str, Any] = {}
    input_tokens: int | None = None
    # The reply's real length, and the most that the request allows.
    output_tokens: int | None = None
    limit: int | None = None
    limit_key: str = LIMITS[0]
    blocks: list[int] = []
    block_size: int = 512
    time_s: float | None = None
    think_s: float | None = None
    session: str | None = None
    # It holds only what is new since its session's last turn.
    adds: bool = False
    label: str | None = None


class LeftOut(Exception):
    """The row is sound, and cannot be measured. The text completes "rows that ..."."""


def _messages(key: str, value: Any) -> list[Message]:
    value = decoded(value)
    if not isinstance(value, list) or not all(isinstance(m, dict) and "role" in m for m in value):
        raise ValueError(f'`{key}` is {value!r:.60}. Write it as [{{"role": "user", "content": "..."}}]')
    if not any(message.get("content") for message in value):
        raise ValueError(f"`{key}` has no message with content. Add one")
    if odd := [m for m in value if not isinstance(m.get("content"), str | list | None)]:
        raise ValueError(f"`{key}` has the content {odd[0]['content']!r:.40}. Write it as text")
    return value


def _has_more_than_text(turns: Any) -> bool:
    """Such a conversation is sent as it is, with its images and its tool calls."""
    if not (isinstance(turns, list) and all(isinstance(turn, dict) and "role" in turn for turn in turns)):
        return False
    return any(turn.get("tool_calls") or isinstance(turn.get("content"), list) for turn in turns)


def _question(key: str, value: Any, material: Any) -> str:
    """Alpaca, Dolly and SQuAD keep what a question is about apart from it."""
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"`{key}` is {value!r:.40}. Fill it with text, or remove the row")
    return f"{value}\n\n{material}" if material and plain_name(key) in ("instruction", "question") else value


def _scored(row: dict[str, Any]) -> dict[str, Any]:
    if "query" in row and "documents" in row:
        scored = {"query": row["query"], "documents": decoded(row["documents"])}
    else:
        scored = {"input": row["input"]} if "input" in row else {}
    if empty := [key for key, value in scored.items() if not (value and isinstance(value, str | list))]:
        raise ValueError(f"`{empty[0]}` is {scored[empty[0]]!r:.40}. Fill it with text, or remove the row")
    return scored


def _with_response(row: dict[str, Any], key: str) -> dict[str, Any]:
    """A gateway logs the server's whole response, in which are the reply and its real length."""
    given = row.get(key)
    response = decoded(given) if isinstance(given, str) and given.startswith("{") else given
    match response:
        case {"choices": [{"message": {"content": reply}} | {"text": reply}, *_]}:
            row[key] = reply
        case {"choices": list()} | {"usage": dict()} | {"error": {"message": str()}}:
            row[key] = None
    for holder in (response, row):
        match holder:
            case {"usage": {"completion_tokens": int(count)}} if count:
                row.pop("usage", None)
                return {"completion_tokens": count} | row
    return row


def _is_another_api(row: dict[str, Any]) -> bool:
    """The Responses API has an `input` too, which is no text to embed."""
    match row:
        case {"max_output_tokens": _} | {"instructions": _, "input": _} | {"input": [{"role": _}, *_]}:
            return True
    return str(row.get("url", "")).endswith(("responses", "moderations"))


def _flattened(document: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The row's keys that have values, with those of a request body inside it. And that body."""
    row = (
        {key: value for key, value in document.items() if not is_missing(value)}
        if isinstance(document, dict)
        else {}
    )
    keys = keys_by_role(tuple(row))
    if "reply" in keys or "usage" in row:
        row = _with_response(row, keys.get("reply", ""))
    if {"input", "output"} <= row.keys() and keys.keys().isdisjoint(PROMPT_ROLES):
        # A data set's question, and no text to embed.
        row["text"] = row.pop("input")
    if "body" not in keys or not keys.keys().isdisjoint(PROMPT_ROLES[:-1]):
        return row, {}
    body = found if isinstance(found := decoded(row.pop(keys["body"])), dict) else {}
    return row | {key: value for key, value in body.items() if not is_missing(value)}, body


def _rows_within(row: dict[str, Any], keys: dict[str, str], shape: str, number: int) -> list[dict[str, Any]]:
    """AIPerf's `turns` are rows, each with its own delay, time and lengths."""
    turns = decoded(row[keys[shape]]) if plain_name(keys[shape]) == "turns" else None
    if not (isinstance(turns, list) and all(isinstance(turn, dict) and "text" in turn for turn in turns)):
        return []
    if any(turn.get("role", "user") != "user" or turn.keys() & {"from", "speaker"} for turn in turns):
        return []
    first = {"session_id": f"{OF_ONE_ROW}{number}"} if "session" not in keys else {}
    first |= {key: value for key, value in row.items() if key != keys[shape]}
    once = {keys.get(role) for role in ("system", "time", "time_ms", "time_s")}
    later = {key: value for key, value in first.items() if key not in once}
    own = ({key: value for key, value in turn.items() if key != "role"} for turn in turns)
    return [(later if place else first) | turn for place, turn in enumerate(own)]


def _block_id(name: str) -> int:
    return int(name) if name.isdecimal() else int.from_bytes(name.encode())


def _name(value: Any) -> str:
    """A data frame writes 7 as 7.0."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


class Turns:
    """Yields a file's turns in its order, and counts what it leaves out."""

    def __init__(self, paths: list[Path], reading: Reading) -> None:
        self.files, self._reading = [Documents(path) for path in paths], reading
        self.left_out: Counter[str] = Counter()
        self.unsent: set[str] = set()
        self._clock = values.Clock()

    def __iter__(self) -> Iterator[Turn]:
        rows = (row for file in self.files for row in file)
        for number, (place, document) in enumerate(rows):
            try:
                yield from self._turns(
                    place, number, {"text": document} if type(document) is str else document
                )
            except LeftOut as why:
                self.left_out[str(why)] += 1
            except ValueError as error:
                raise InputError(f"{place}: {error}.") from None

    def _turns(self, place: str, number: int, document: Any) -> list[Turn]:
        row, body = _flattened(document)
        keys, prompts_only = keys_by_role(tuple(row)), self._reading.prompts_only
        if _is_another_api(row):
            raise LeftOut("are for an API that is not measured")
        if not prompts_only and keys.keys().isdisjoint(PROMPT_ROLES[:-1]) and (scored := _scored(row)):
            fields = self._fields(row, keys, "", body, isinstance(document, Cells))
            turn = Turn(
                place=place, fields={k: v for k, v in fields.items() if k not in scored}, scored=scored
            )
            self._timing(turn, row, keys)
            return [replace(turn, session=None)]
        if not (shape := next((role for role in PROMPT_ROLES if role in keys), None)):
            raise ValueError(f"found no prompt in {document!r:.60}. {SHAPES}")
        if not prompts_only and (inner := _rows_within(row, keys, shape, number)):
            return [turn for one in inner for turn in self._turns(place, number, one)]
        turn = Turn(place=place, fields=self._fields(row, keys, shape, body, isinstance(document, Cells)))
        self._lengths(turn, row, keys, shape)
        if not prompts_only:
            self._timing(turn, row, keys)
        key, value = keys[shape], row[keys[shape]]
        system = [{"role": "system", "content": text_of(row[keys["system"]])}] if "system" in keys else []
        system = [] if prompts_only or not (system and system[0]["content"]) else system
        if shape in ("conversation", "dialog") and not _has_more_than_text(value := decoded(value)):
            questions = plain_name(key) == "turns"  # MT-Bench has no replies.
            messages = list(spoken(value, all_questions=questions))
            if not prompts_only:
                return self._conversation(
                    turn, number, alternating(system + messages, merge=not questions), split=True
                )
            turn.prompt, turn.reply = first_exchange(messages)
            if not turn.prompt or not (turn.reply or turn.output_tokens):
                raise LeftOut("have no question and answer")
        elif shape == "messages" or (isinstance(value, list) and value and isinstance(value[0], dict)):
            turn.prompt = messages = _messages(key, value)
            messages[:0] = system if messages[0]["role"] != "system" else []
            if (
                len(messages) > 1
                and messages[-1]["role"] == "assistant"
                and not row.get("continue_final_message")
            ):
                # A log's row is one request. A data set's is a whole conversation.
                if not (prompts_only or body or turn.session or turn.time_s is not None):
                    return self._conversation(turn, number, messages)
                turn.reply = messages.pop()
            # A whole request begins with a system prompt, or has earlier replies in it.
            roles = [message["role"] for message in messages]
            turn.adds = roles[0] not in ("system", "developer") and "assistant" not in roles[1:]
        elif shape != "input_tokens":
            text = _question(key, value, row.get(keys.get("input", "")))
            turn.prompt = [*system, {"role": "user", "content": text}] if system else text
            turn.completion, turn.adds = shape == "prompt" and turn.session is None, True
        if not turn.reply and isinstance(reply := row.get(keys.get("reply", "")), str) and reply.strip():
            turn.reply = {"role": "assistant", "content": reply}
        if prompts_only and not (turn.output_tokens or turn.reply):
            raise ValueError("the reply has no length. Add `output_tokens` to the row, or set `osl`")
        return [turn]

    def _conversation(
        self, turn: Turn, number: int, messages: list[Message], *, split: bool = False
    ) -> list[Turn]:
        """Only its first turn has a time."""
        turn.session, turn.input_tokens = turn.session or f"{OF_ONE_ROW}{number}", None
        later = replace(turn, adds=True, time_s=None)
        found = enumerate(exchanges(messages, split=split))
        if not (
            turns := [replace(later if n else turn, prompt=added, reply=reply) for n, (added, reply) in found]
        ):
            raise LeftOut("have no question")
        return turns

    def _lengths(self, turn: Turn, row: dict[str, Any], keys: dict[str, str], shape: str) -> None:
        reading = self._reading
        # llama.cpp and LM Studio take -1 for no limit.
        if "limit" in keys and values.number(row[keys["limit"]]) == -1:
            keys = {role: key for role, key in keys.items() if role != "limit"}
        turn.input_tokens, turn.output_tokens, turn.limit = (
            values.count(keys[role], row[keys[role]]) if role in keys else None
            for role in ("input_tokens", "output_tokens", "limit")
        )
        # As BurstGPT records a request that failed.
        if 0 in (turn.output_tokens, turn.limit) or (shape == "input_tokens" and not turn.input_tokens):
            raise LeftOut("have a length of 0")
        if LIMITS[1] in row and not reading.prompts_only:
            turn.limit_key = LIMITS[1]
        if reading.prompts_only and turn.limit and "output_tokens" not in row:
            turn.output_tokens = turn.limit
        turn.output_tokens = reading.osl or turn.output_tokens
        if shape != "input_tokens":
            return
        if not (turn.output_tokens or turn.limit):
            raise ValueError("has the length of a prompt, and none of its reply. Add it, or set `osl`")
        names = set(map(plain_name, row))
        turn.block_size = reading.block_size or (16 if "chatid" in names else 512)
        turn.adds = "blocks" not in keys and "requesttokens" not in names
        ids = decoded(row.get(keys.get("blocks", ""), []))
        if not isinstance(ids, list) or not all(isinstance(one, int | float | str) for one in ids):
            raise ValueError(f"`hash_ids` is {ids!r:.40}. Write it as a list of whole numbers")
        if ids and abs(len(ids) * turn.block_size - (turn.input_tokens or 0)) >= turn.block_size:
            problem = f"{len(ids)} `hash_ids` of {turn.block_size} tokens do not make {turn.input_tokens}"
            raise ValueError(f"{problem}. Set `block_size`")
        turn.blocks = [one if type(one) is int else _block_id(_name(one)) for one in ids]

    def _fields(
        self, row: dict[str, Any], keys: dict[str, str], shape: str, body: dict[str, Any], texts: bool
    ) -> dict[str, Any]:
        reading = self._reading
        known = REQUEST_FIELDS if reading.prompts_only else LOGGED_FIELDS
        given = {key: value for key, value in row.items() if key in known or key in body}
        for key in row.keys() - given.keys() - set(keys.values()) - {reading.label or "label"}:
            if not _BOOKKEEPING.fullmatch(plain_name(key)):
                self.unsent.add(key)
        if texts:
            given = {
                key: value if key in ("model", "user") else decoded(value) for key, value in given.items()
            }
        # In a recorded conversation, and in BurstGPT, `model` is the one that wrote the reply.
        recorded = shape in ("conversation", "dialog") or plain_name(keys.get(shape, "")) == "requesttokens"
        fields = checked_fields(given, (*reading.overridden, *("model",) * recorded))
        if fields.get("n", 1) != 1:
            raise LeftOut("ask for several replies, by `n`")
        return fields

    def _timing(self, turn: Turn, row: dict[str, Any], keys: dict[str, str]) -> None:
        names = {plain_name(key): key for key in row}
        # BurstGPT and Bailian count seconds.
        usual_s = 1 if "requesttokens" in names or "chatid" in names else 1e-3
        for role, unit_s in (("time", usual_s), ("time_ms", 1e-3), ("time_s", 1)):
            if key := keys.get(role):
                turn.time_s = self._clock.seconds(key, row[key], unit_s)
        for role, unit_s in (("delay_ms", 1e-3), ("think_s", 1)):
            if key := keys.get(role):
                turn.think_s = values.span(key, row[key], unit_s)
        turn.session = _name(row[keys["session"]]) or None if "session" in keys else None
        label = self._reading.label or ("model" if "requesttokens" in names else "label")
        turn.label = _name(row[key])[:100] if (key := names.get(plain_name(label))) else None
