"""Every derived file of a run, without Snakemake."""

from pathlib import Path

from tokensweep.compare.stage import compare
from tokensweep.derive.outcomes import refresh
from tokensweep.report.stage import report
from tokensweep.run.layout import Run
from tokensweep.spec.verdict import Margins
from tokensweep.summarize.stage import summarize
from tokensweep.tuning.stage import conclude


def rederive(run: Run) -> None:
    refresh(run, plan := run.plan())
    for search in plan.searches:
        conclude(run, plan, search)


def rebuild(run: Run, baseline: Path | None, margins: Margins) -> None:
    rederive(run)
    summarize(run)
    compare(run, baseline, margins)
    report(run)
