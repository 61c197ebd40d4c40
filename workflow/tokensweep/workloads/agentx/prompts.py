"""A turn's messages, cut from the pool when they are sent. Nothing is tokenised or escaped here."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokensweep.workloads.agentx.index import block_keys
from tokensweep.workloads.agentx.tree import Stream

# About 60 kB and 50 microseconds for blocks of 64 tokens.
_BLOCKS_PER_PIECE = 256


class Message(NamedTuple):
    role: str
    first_block: int
    blocks: int


def messages(stream: Stream, number: int) -> list[Message]:
    """The turn's tail belongs to the last of them, which may have no whole block."""
    turn = stream.turns[number]
    found = []
    if not turn.added - turn.lead and (turn.tail_tokens or not turn.kept + turn.added):
        found.append(Message("user", 0, 0))
    blocks = turn.kept + turn.added
    while number >= 0:
        turn = stream.turns[number]
        own = blocks - turn.kept
        if own > turn.lead:
            found.append(Message("user", turn.first_block + turn.lead, own - turn.lead))
        if lead := min(own, turn.lead):
            found.append(Message("assistant" if number else "system", turn.first_block, lead))
        blocks, number = turn.kept, turn.parent
    return found[::-1]


class Rendered(NamedTuple):
    """The JSON of `messages`, without its brackets. Each piece is made when it is asked for."""

    size: int
    pieces: Iterator[bytes]


class Renderer:
    def __init__(self, pool: Path, blocks: NDArray[np.uint32]) -> None:
        self._text = (pool / "text").read_bytes()
        self._bounds = np.load(pool / "bounds.npy")
        self._blocks = blocks

    def render(self, stream: Stream, number: int, block_size: int, marker: str) -> Rendered:
        """`marker` opens the user's first message, so that no other play has cached what follows."""
        listed = messages(stream, number)
        whole, rest = divmod(stream.turns[number].tail_tokens, block_size)
        tail = block_keys(np.arange(whole + bool(rest)), f"{stream.name}:{number}")
        keys = np.concatenate(
            [*(self._blocks[m.first_block : m.first_block + m.blocks] for m in listed), tail]
        )
        firsts = keys % (len(self._bounds) - block_size)
        starts, stops = self._bounds[firsts], self._bounds[firsts + block_size]
        if rest:
            stops[-1] = self._bounds[firsts[-1] + rest]
        # What goes before a block's text, by that block's place in the prompt.
        openings: list[tuple[int, bytes]] = []
        place, opening = 0, f"[rid:{marker}]\\n\\n"
        for message in listed:
            text = f'{{"role":"{message.role}","content":"'
            if message.role == "user":
                text, opening = text + opening, ""
            openings.append((place, (b'"},' if openings else b"") + text.encode()))
            place += message.blocks
        size = int((stops - starts).sum()) + sum(len(text) for _, text in openings) + 2
        return Rendered(size, self._pieces(starts, stops, openings))

    def _pieces(
        self, starts: NDArray[np.int64], stops: NDArray[np.int64], openings: list[tuple[int, bytes]]
    ) -> Iterator[bytes]:
        text, parts = self._text, []
        ends = [place for place, _ in openings[1:]] + [len(starts)]
        for (place, opening), end in zip(openings, ends, strict=True):
            parts.append(opening)
            for first in range(place, end, _BLOCKS_PER_PIECE):
                span = slice(first, min(first + _BLOCKS_PER_PIECE, end))
                parts += [text[a:b] for a, b in zip(starts[span].tolist(), stops[span].tolist(), strict=True)]
                if len(parts) >= _BLOCKS_PER_PIECE:
                    yield b"".join(parts)
                    parts.clear()
        yield b"".join([*parts, b'"}'])
