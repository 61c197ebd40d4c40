"""`tokensweep report`."""

import contextlib
import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path

from tokensweep.analysis.compare.compare import against, stamp
from tokensweep.analysis.compare.sides import check_baseline, is_pattern
from tokensweep.analysis.summarize.row import SummaryRow
from tokensweep.analysis.summarize.terminal import print_summary
from tokensweep.errors import Fault, InputError
from tokensweep.files import read_json
from tokensweep.garbage import collect_rarely
from tokensweep.pipeline.plan.renames import left_out
from tokensweep.pipeline.rebuild import rebuild
from tokensweep.pipeline.snakemake.settings import load_settings
from tokensweep.spec.verdict import Margins
from tokensweep.store.cache.locks import holder, try_lock
from tokensweep.store.layout import Run
from tokensweep.store.results.comparison import Comparison


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run's name or folder")
    parser.add_argument(
        "--baseline", type=Path, metavar="PATH", help="default: the one that the run last had"
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="write there, and leave the run as it is")


def _comparison(run: Run, rows: list[SummaryRow], baseline: Path | None) -> Comparison:
    last = Comparison()
    with contextlib.suppress(FileNotFoundError, InputError):
        last = read_json(run.comparison, Comparison)
    margins = Margins(**last.settings) if last.settings else load_settings({}).compare
    if not baseline and last.baseline:
        baseline = Path(last.baseline)
        if not baseline.exists() and last.stamp == stamp(rows):
            return last
        if not (baseline.exists() or is_pattern(baseline)):
            print(f"The baseline {baseline} is gone and the results have changed. Name one with --baseline.")
            baseline = None
    return against(baseline, rows, margins)


def run(arguments: Namespace) -> int:
    collect_rarely()
    source, out = Run.find(arguments.run), arguments.out
    if arguments.baseline:
        check_baseline(arguments.baseline, source)
    if out and Run(out).plan_file.exists():
        raise InputError(f"{out}: is a run. Give --out a folder of its own, or leave it out.")
    with contextlib.nullcontext(False) if out else try_lock(source.state / "lock") as locked:
        if not (out or locked):
            out, by = Path(tempfile.mkdtemp(prefix="tokensweep-report-")), holder(source.state / "lock")
            print(f"{source.folder} is being run by {by}, so this is written elsewhere.")
        into = Run(out) if out else None
        unwritten = rebuild(source, lambda rows: _comparison(source, rows, arguments.baseline), into)
    print_summary(into or source, source)
    print(*left_out(source, source.plan()), f"Report: {(into or source).report}", sep="\n")
    if unwritten:
        raise Fault("folder_not_writable", "\n".join(dict.fromkeys(unwritten[:10])))
    return 0
