"""`tokensweep history`. It writes into no run."""

from argparse import ArgumentParser, Namespace
from itertools import islice
from pathlib import Path

from tokensweep.analysis.summarize.terminal import aligned, wrapped
from tokensweep.files import json_text, write_json, write_text
from tokensweep.garbage import collect_rarely
from tokensweep.pipeline.snakemake.settings import load_settings

_MOST_STEPS = 5


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="+", type=Path, metavar="RUN", help="a run's name or folder, or its summary.csv"
    )
    parser.add_argument("--json", action="store_true", help="print what history.json would hold")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="write history.html, with every trend, and history.json there"
    )


def run(arguments: Namespace) -> int:
    # These import pandas, which `--help` should not wait for.
    from tokensweep.analysis.history.history import history_of, history_page
    from tokensweep.analysis.history.wording import headline, sections

    collect_rarely()
    history, trends, steps = history_of(arguments.runs, load_settings({}).compare)
    if out := arguments.out:
        write_json(out / "history.json", history)
        write_text(out / "history.html", history_page(history, trends, steps))
    if arguments.json:
        print(json_text(history))
        return 0
    print(wrapped(headline(history)), end="\n\n")
    for heading, table in islice(sections(history), 2 * _MOST_STEPS):
        print(wrapped(heading), *(aligned(table, "--json") if table.lines else ()), "", sep="\n")
    if (earlier := len({step.run for step in history.changes}) - _MOST_STEPS) > 0:
        print(f"... and steps at {earlier:,} earlier runs in --json")
    latest = history.latest
    verdict = f"Verdict on {history.runs[-1]}: {latest.verdict}. {latest.headline}"
    print(*map(wrapped, [*history.notes[-10:], verdict, *latest.regressions[:10]]), sep="\n")
    print(f"Trends: {out / 'history.html'}" if out else "`--out DIR` draws every trend.")
    return 0
