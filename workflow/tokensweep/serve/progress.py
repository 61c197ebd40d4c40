"""Tells a stalled boot from a slow one."""

import time
from collections.abc import Callable
from pathlib import Path

from tokensweep.serve.diagnosis import HARMLESS

_MOVED_BYTES = 1 << 20


class Progress:
    """A boot moves while it logs, starts a process, reads from storage or changes its memory."""

    def __init__(self, patience_s: float, activity: Callable[[], list[dict[str, int]]]) -> None:
        self._patience_s = patience_s
        self._activity = activity
        self._read: dict[Path, int] = {}
        self._moved()

    def _moved(self) -> None:
        self._since_s = time.monotonic()
        self._before: list[dict[str, int]] | None = None

    def _logged(self, log: Path) -> bool:
        with log.open("rb") as file:
            file.seek(self._read.get(log, 0))
            lines = file.read().decode(errors="replace").splitlines()
            self._read[log] = file.tell()
        return any(line.strip() and not HARMLESS.search(line) for line in lines)

    def stalled(self, logs: list[Path]) -> bool:
        if sum(map(self._logged, logs)):
            self._moved()
        quiet_s = time.monotonic() - self._since_s
        # Asking the nodes costs an `srun` each, so it waits until the logs have long been quiet.
        if self._before is None:
            if quiet_s > self._patience_s / 2:
                self._before = self._activity()
        elif quiet_s > self._patience_s:
            if not any(map(_differ, self._before, self._activity())):
                return True
            self._moved()
        return False


def _differ(before: dict[str, int], after: dict[str, int]) -> bool:
    return any(pid not in before or abs(after[pid] - before[pid]) > _MOVED_BYTES for pid in after)
