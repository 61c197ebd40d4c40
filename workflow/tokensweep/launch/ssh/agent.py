"""Home's end of the process on a host that answers its calls, holds the host's lock and owns its job."""

import contextlib
import json
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar, cast

from tokensweep.errors import Fault
from tokensweep.files import cache_root
from tokensweep.launch import calls, host_lock
from tokensweep.launch.ssh import resident
from tokensweep.launch.ssh.environment import Environment, install
from tokensweep.launch.ssh.host import Host

T = TypeVar("T")


def say(text: str) -> None:
    sys.stderr.write(f"{text}\n")
    sys.stderr.flush()


def user_of(path: Path) -> str:
    """Names a file of this machine, for as long as which a host keeps something."""
    return f"{socket.gethostname()}:{path.absolute()}"


class Agent:
    """It runs from `brought`, which is copied if need be, or `python`, or else what was last brought."""

    def __init__(self, host: Host, brought: Environment | None = None, python: str | None = None) -> None:
        self.host, self._brought = host, brought
        at_home = brought.python if brought else python
        self.python = host.place(at_home) if at_home else host.facts.python
        self._writing = threading.Lock()

    def __enter__(self) -> Self:
        if self._brought:
            if self.host.facts.python == self.python:
                with contextlib.suppress(Fault):  # Part of it may have been pruned since.
                    return self._start()
            say(f"{self.host.name}: copying tokensweep's environment")
            install(self.host, self._brought)
        return self._start()

    def _start(self) -> Self:
        self._said = tempfile.TemporaryFile()  # noqa: SIM115
        cache = f"TOKENSWEEP_CACHE={self.host.place(cache_root(self.host.site.cache))}"
        argv = ["env", cache, self.python, "-I", "-m", resident.__name__, str(self.host.settings.timeout)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = self.host.start(argv, stderr=self._said, **pipes)
        threading.Thread(target=self._beat, args=(self._process,), daemon=True).start()
        self._rsync = self.ask(resident.rsync, doing="Starting tokensweep")
        return self

    def __exit__(self, *_: object) -> None:
        assert self._process.stdin
        with self._writing, contextlib.suppress(OSError):
            self._process.stdin.close()

    def _send(self, line: str) -> None:
        assert self._process.stdin
        with self._writing, contextlib.suppress(OSError, ValueError):  # The missing answer says why.
            self._process.stdin.write(f"{line}\n".encode())
            self._process.stdin.flush()

    def _beat(self, process: "subprocess.Popen[bytes]") -> None:
        """sshd does not notice a peer that has fallen silent, so the agent listens for this."""
        while process.poll() is None:
            self._send("")
            time.sleep(self.host.settings.timeout / 6)

    def ask(self, function: Callable[..., T], *arguments: Any, doing: str = "A step of the job") -> T:
        """Calls a function there. What goes in and comes out must be JSON, and travels on no command line."""
        assert self._process.stdout
        self._send(json.dumps([calls.name_of(function), arguments]))
        if not (line := self._process.stdout.readline()).endswith(b"\n"):
            self._process.wait()
            self._said.seek(0)
            said = self._said.read().decode(errors="replace") or "tokensweep's process there was killed"
            raise self.host.fault(doing, said)
        value, failure = json.loads(line)
        if failure:
            raise self.host.fault(doing, failure)
        return cast(T, value)

    def rsync(self, words: Sequence[str], doing: str, progress: Callable[[str], None] | None = None) -> None:
        self.host.rsync(self._rsync, words, doing, progress)

    def try_lock(self, purpose: str) -> str | None:
        """Returns who has the host instead."""
        return self.ask(resident.lock, host_lock.signed(purpose))

    @contextlib.contextmanager
    def locked(self, purpose: str) -> Iterator[None]:
        """A copy or a build would disturb a measurement as much as a second server would."""
        host_lock.wait_for(self.host.name, lambda: self.try_lock(purpose))
        try:
            yield
        finally:
            with contextlib.suppress(Fault):
                self.ask(resident.unlock)
