"""Runs on a host for as long as home is heard from, and then ends all that it started.

Each line of its input is a call, or is empty to say that home is alive. The public functions here are those
that need this process itself.
"""

import contextlib
import json
import os
import queue
import select
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from pkgutil import resolve_name
from typing import NoReturn

from tokensweep import guard, marks
from tokensweep.errors import Fault, InputError
from tokensweep.launch import host_lock
from tokensweep.process import CLEANUP_S, run_quietly

# The names in the environment that came from the login, and not from home or from the job.
LOGIN = "TOKENSWEEP_LOGIN"
# A job stops its servers, each of which has 10 s, and removes their containers.
_TEARDOWN_S = 90
_GRACE_S = 15
_QUIET_S = 1

_locks: list[contextlib.ExitStack] = []
_jobs: list["subprocess.Popen[bytes]"] = []
_folders: list[str] = []


def rsync() -> str:
    return str(Path(sys.executable).resolve().with_name("rsync"))


def lock(who: str) -> str | None:
    """Returns who has it instead."""
    if _locks:
        return None
    if not (holder := host_lock.take(held := contextlib.ExitStack(), who, whole=True)):
        _locks.append(held)
    return holder


def unlock() -> None:
    while _locks:
        _locks.pop().close()


def socket_folder() -> str:
    """Not in the site's folder: a socket's path must be short."""
    _folders.append(tempfile.mkdtemp(prefix="tokensweep-"))
    return _folders[-1]


def end_leftovers(jobs: str, pattern: str, runtime: str) -> list[int]:
    """Of jobs whose agent was killed, or whose host was restarted. Returns the processes that survive."""
    runs = list(Path(jobs).glob(f"{pattern}/*/*/"))
    survivors = marks.end(lambda: [one for run in runs for one in marks.of_run(run)], _GRACE_S)
    if runs and runtime.endswith(("docker", "podman")):
        # One that still runs is not ours: those end as their input closes.
        stopped = "--filter=name=^tokensweep- --filter=status=exited --filter=status=created"
        script = f'"$0" ps --all --quiet {stopped} | xargs -r "$0" rm --force'
        run_quietly(["sh", "-c", script, runtime], CLEANUP_S)
    return [process.pid for process in survivors]


def start_job(argv: list[str], env: dict[str, str], folder: str, log: str) -> None:
    login = " ".join(name for name in os.environ if name not in env)
    with Path(log).open("ab") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        merged = os.environ | env | {LOGIN: login}
        _jobs.append(subprocess.Popen([*argv, str(os.getpid())], cwd=folder, env=merged, **streams))  # type: ignore[call-overload]


def stop_job() -> None:
    for job in _jobs:
        job.terminate()


def news(log: str, offset: int, journal: str, seen: str) -> tuple[int | None, str, int, str]:
    """Waits a moment for any of: the job's exit code, more of its output, and a new state of its journal."""
    deadline = time.monotonic() + _QUIET_S
    while True:
        code, state = _jobs[-1].poll(), seen
        with contextlib.suppress(FileNotFoundError):
            state = str(Path(journal).stat().st_mtime_ns)
        with Path(log).open("rb") as output:
            output.seek(offset)
            lines = b"".join(output.read().rpartition(b"\n")[:2])
        if code is not None or lines or state != seen or time.monotonic() > deadline:
            return code, lines.decode(errors="replace"), offset + len(lines), state
        time.sleep(0.05)


def _end() -> NoReturn:
    """The lock is held to the last."""
    stop_job()
    for job in _jobs:
        with contextlib.suppress(subprocess.TimeoutExpired):
            job.wait(_TEARDOWN_S)
    marks.end(guard.descendants, _GRACE_S)
    for folder in _folders:
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _listen(lines: "queue.SimpleQueue[bytes]", silence_s: float) -> None:
    pending = b""
    with contextlib.suppress(OSError):
        while select.select([0], [], [], silence_s)[0] and (chunk := os.read(0, 1 << 20)):
            *whole, pending = (pending + chunk).split(b"\n")
            for line in filter(None, whole):
                lines.put(line)
    _end()


def main(silence_s: float) -> None:
    guard.adopt_orphans()
    # Nothing that a call prints may pass for an answer.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(lines, silence_s), daemon=True).start()
    try:
        while True:
            name, arguments = json.loads(lines.get())
            try:
                answer: tuple[object, str | None] = resolve_name(name)(*arguments), None
            except (Fault, InputError, OSError) as error:
                answer = None, str(error)
            print(json.dumps(answer), file=answers, flush=True)
    except BaseException:
        with contextlib.suppress(OSError):
            sys.excepthook(*sys.exc_info())
        _end()


if __name__ == "__main__":
    # By its name, or the calls would find a second copy of this module, with other locks.
    resolve_name("tokensweep.launch.ssh.resident:main")(float(sys.argv[1]))
