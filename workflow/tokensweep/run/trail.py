"""The points that a search has chosen so far. They join the plan as ordinary points."""

import contextlib
from pathlib import Path

from tokensweep.files import Stored, read_json
from tokensweep.run.plan import Point, Search, Server


class Trail(Stored, kw_only=True):
    fingerprint: str
    points: list[Point] = []
    servers: dict[str, Server] = {}
    jobs: list[str] = []
    finished: bool = False
    # The budget that ran out.
    exhausted_gpu_hours: float | None = None

    def is_open(self, search: Search) -> bool:
        """Whether a rerun goes on with it."""
        raised = (
            self.exhausted_gpu_hours is None or (search.budget_gpu_hours or 1e99) > self.exhausted_gpu_hours
        )
        return not self.finished and raised


def trail_file(run_folder: Path, search: Search) -> Path:
    return run_folder / search.folder / "@trails" / f"{search.fingerprint}.json"


def trail_of(run_folder: Path, search: Search) -> Trail:
    with contextlib.suppress(FileNotFoundError):
        return read_json(trail_file(run_folder, search), Trail)
    return Trail(fingerprint=search.fingerprint)
