"""The summary as a sweep prints it. This runs inside Snakemake, so it imports little."""

import contextlib
import textwrap
from collections.abc import Iterator

from tokensweep.files import read_json
from tokensweep.results.comparison import Conclusion
from tokensweep.run.layout import Run
from tokensweep.summarize.row import Row
from tokensweep.summarize.table import read_rows
from tokensweep.summarize.wording import SIMULATED, Table, one_line, result_tables, some, tally, troubles

WIDTH = 100
_MOST_LINES = 40
_MOST_CAUSES = 10


def wrapped(text: str, indent: str = "") -> str:
    """Paths stay whole, so that they can be copied."""
    options = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.TextWrapper(WIDTH, indent, indent, **options).fill(one_line(text))  # type: ignore[arg-type]


def aligned(table: Table, rest: str) -> Iterator[str]:
    """`rest` says where the lines that do not fit are."""
    lines = [[one_line(cell) for cell in line] for line in (table.header, *table.lines[:_MOST_LINES])]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    widths[0] = min(widths[0], max(16, WIDTH - sum(widths[1:]) - 2 * len(widths[1:])))
    for name, *others in lines:
        # Names that are cut short could look alike, so a long one gets a line of its own.
        if len(name) > widths[0]:
            yield name
        cells = enumerate(zip([name if len(name) <= widths[0] else "", *others], widths, strict=True))
        yield "  ".join(c.ljust(w) if place < table.words else c.rjust(w) for place, (c, w) in cells).rstrip()
    if len(table.lines) > _MOST_LINES:
        yield f"... and {len(table.lines) - _MOST_LINES:,} more in {rest}"


def summary_lines(rows: list[Row]) -> Iterator[str]:
    for table in result_tables(rows, wide=False):
        yield from (*aligned(table, "summary.csv"), "")
    causes = troubles(rows)
    for cause in causes[:_MOST_CAUSES]:
        yield wrapped(f"{cause.status} ({cause.reason}): {some(cause.points)}")
        yield from (wrapped(line, "  ") for line in cause.message.splitlines() if line.strip())
    if len(causes) > _MOST_CAUSES:
        yield f"... and {len(causes) - _MOST_CAUSES:,} more causes in summary.csv"
    if any(row.simulated for row in rows):
        yield SIMULATED
    yield tally(rows)


def print_summary(run: Run) -> None:
    lines = list(summary_lines(read_rows(run.summary_csv)))
    with contextlib.suppress(FileNotFoundError):
        if (conclusion := read_json(run.comparison, Conclusion)).verdict != "no-baseline":
            lines.append(wrapped(f"Verdict: {conclusion.verdict}. {conclusion.headline}"))
    print("\n".join(lines), flush=True)
