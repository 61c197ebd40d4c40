"""The `summarize` rule."""

from tokensweep.run.layout import Run
from tokensweep.summarize.results import results_of
from tokensweep.summarize.rows import rows_of
from tokensweep.summarize.table import write_rows


def summarize(run: Run) -> None:
    plan = run.plan()
    write_rows(run.summary_csv, rows_of(plan, results_of(run, plan)))
