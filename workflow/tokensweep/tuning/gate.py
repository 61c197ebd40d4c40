"""A search that broke off fails the sweep. One that found nothing, or used up its budget, has answered."""

from tokensweep.files import read_json
from tokensweep.results.search import SearchResult
from tokensweep.run.layout import Run


def unfinished(run: Run) -> list[str]:
    results = ((search, read_json(run.search_file(search), SearchResult)) for search in run.plan().searches)
    return [
        f"{s.folder}: {result.notes[0]}"
        for s, result in results
        if not (result.finished or result.out_of_budget)
    ]
