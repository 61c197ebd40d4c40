"""The `compare` rule."""

from pathlib import Path
from typing import TYPE_CHECKING

from tokensweep.compare.sides import baseline_rows, current, history_rows, located
from tokensweep.files import write_json
from tokensweep.results.comparison import Comparison
from tokensweep.run.layout import Run
from tokensweep.summarize.row import Row

if TYPE_CHECKING:
    from tokensweep.spec.verdict import Margins


def check_baseline(path: Path) -> None:
    baseline_rows(path)


def against(baseline: Path, new: list[Row], margins: "Margins") -> Comparison:
    from tokensweep.compare.judge import judge

    comparison = judge(baseline_rows(baseline), new, margins, history_rows(margins.history))
    comparison.baseline = str(located(baseline).absolute())
    return comparison


def compare(run: Run, baseline: Path | None, margins: "Margins") -> None:
    write_json(run.comparison, against(baseline, current(run), margins) if baseline else Comparison())
