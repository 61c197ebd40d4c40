"""The request table, which every workload and client writes and `measure` reads.

table.json            the format's version
requests-<part>.jsonl a `RequestRow` on each line, as requests end
gaps-<part>.u32       those rows' gaps in the same order: microseconds, little-endian
client-<part>.json    the `Health` of the process that wrote them, where it is our own client
server-metrics.jsonl  a `Scrape` on each line, where the server has /metrics
"""

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self

import msgspec

from tokensweep.files import Stored, write_json

VERSION_FILE = "table.json"
SCRAPES_FILE = "server-metrics.jsonl"


class Uneven(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    """Of a reply whose tokens did not come one at a time."""

    # Reasoning that the server counted and did not stream.
    hidden_tokens: int | None = None
    # The opening is the chunks that came together with the first.
    opening_chunks: int | None = None
    opening_end_s: float | None = None
    # The server's own count by then, where it counts in every chunk.
    opening_counted_tokens: int | None = None
    # About the fewest tokens that the text can be: all of it, and the opening.
    shown_tokens: float | None = None
    opening_shown_tokens: float | None = None


class RequestRow(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    """Instants are epoch seconds. What was not measured is None."""

    index: int
    status: Literal["completed", "failed", "cancelled"]
    warmup: bool = False
    # A code, and the server's or the system's own words.
    error: str | None = None
    message: str | None = None
    # What latencies are timed from: the first byte sent or, in an open loop, the intended time.
    start_s: float
    # When the reply began, which may be long before its first token.
    first_byte_s: float | None = None
    first_token_s: float | None = None
    first_answer_s: float | None = None
    last_token_s: float | None = None
    # The last sign of life, so that waiting for a dead request does not stretch the window.
    end_s: float
    # When all of a completed reply had come, with its counts.
    reply_end_s: float | None = None
    # As the server counted them.
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    asked_input_tokens: int | None = None
    asked_output_tokens: int | None = None
    finish_reason: str | None = None
    # Chunks that carried tokens, those of them without text, and the size of the text.
    chunks: int | None = None
    blank_chunks: int | None = None
    text_bytes: int | None = None
    uneven: Uneven | None = None
    # TCP and TLS. None on a connection that was reused.
    connect_s: float | None = None
    # How much of the TTFT was spent waiting for that, which only an open loop counts.
    connect_wait_s: float | None = None
    # The server closed a reused connection instead of answering, and this went again on a new one.
    resent: bool = False
    # How late the client was in sending, and how much of the TTFT may be its own lateness.
    lag_s: float | None = None
    ttft_doubt_s: float | None = None
    # How many entries of the gaps file are this row's. The writer sets it.
    gaps: int = 0
    tags: dict[str, Any] | None = None


class Health(Stored, kw_only=True):
    measured: bool
    wall_s: float
    cpu_s: float
    longest_stall_s: float
    clock_step_s: float
    # Of the replies, those whose first token the kernel stamped.
    kernel_stamp_share: float | None
    ssh_tunnel: bool = False


class Scrape(msgspec.Struct):
    time_s: float
    # A position in `Target.metrics_urls`.
    source: int
    values: dict[str, float]


class TableWriter:
    """Each process that writes to a folder has a `part` of its own."""

    def __init__(self, folder: Path, part: str = "0") -> None:
        self._health_file = folder / f"client-{part}.json"
        self._encode = msgspec.json.Encoder().encode
        if not (folder / VERSION_FILE).exists():
            write_json(folder / VERSION_FILE, Stored())
        self._rows = (folder / f"requests-{part}.jsonl").open("xb", buffering=1 << 16)
        self._gaps = (folder / f"gaps-{part}.u32").open("xb", buffering=1 << 16)

    def add(self, row: RequestRow, gaps_s: Sequence[float] = ()) -> None:
        """`gaps_s` are the times between the reply's token chunks, where they were timed."""
        row.gaps = len(gaps_s)
        microseconds = [int(gap * 1e6 + 0.5) & 0xFFFFFFFF if gap > 0 else 0 for gap in gaps_s]
        self._gaps.write(struct.pack(f"<{row.gaps}I", *microseconds))
        self._rows.write(self._encode(row) + b"\n")

    def add_health(self, health: Health) -> None:
        write_json(self._health_file, health)

    def flush(self) -> None:
        self._gaps.flush()
        self._rows.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._gaps.close()
        self._rows.close()
