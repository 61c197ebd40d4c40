"""`report.html`."""

import html

from tokensweep.report.contents import Contents
from tokensweep.report.markdown import markdown
from tokensweep.results.comparison import Comparison


def page(contents: Contents, comparison: Comparison) -> str:
    return f"<!doctype html><meta charset=utf-8><pre>{html.escape(markdown(contents, comparison))}</pre>"
