"""Being told to stop. A signal only sets a flag, so it cannot part a finished capture from its record."""

import contextlib
import os
import signal
import time
from collections.abc import Iterator

from tokensweep.errors import Fault

# Left at the end of an allocation for saving and tearing down.
_TEARDOWN_S = 15


class Stop(Fault):
    """Ends the job, not only the point."""


class Stopping:
    def __init__(self, owner: int) -> None:
        self._owner = owner
        self._signal: int | None = None
        self._interruptible = False
        self.ends_at_s: float | None = None
        self.budget_ends_s = float("inf")
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:
                signal.signal(number, self._note)

    def _note(self, number: int, _: object) -> None:
        self._signal = self._signal or number  # After Ctrl-C, the sweep also sends SIGTERM.
        if self._interruptible:
            self.check()

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """For a long wait that has nothing to lose: a signal raises `Stop` at once."""
        self._interruptible = True
        try:
            yield
        finally:
            self._interruptible = False

    def seconds_left(self) -> float:
        return float("inf") if self.ends_at_s is None else self.ends_at_s - _TEARDOWN_S - time.time()

    def cause(self) -> Stop | None:
        if time.time() > self.budget_ends_s:
            return Stop("budget", "The search has used its budget.")
        if self.seconds_left() < 0:
            return Stop("time_limit", "The job reached its time limit. Run the same command to continue.")
        if self._signal or os.getppid() != self._owner:
            how = signal.Signals(self._signal).name if self._signal else "the end of its Snakemake"
            how = "Ctrl-C" if self._signal == signal.SIGINT else how
            return Stop("interrupted", f"The job was stopped by {how}. Run the same command to continue.")
        return None

    def requested(self) -> bool:
        return self.cause() is not None

    def check(self) -> None:
        if stop := self.cause():
            raise stop
