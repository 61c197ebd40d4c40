"""Questions that only a node itself can answer. `python -m` of this prints one answer as JSON."""

import contextlib
import json
import random
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any

import msgspec
import psutil

from tokensweep.redaction import redact
from tokensweep.telemetry.devices import visible_gpus

# In the environment of every process of a boot. Under Pyxis and Docker they are not our descendants.
MARK = "TOKENSWEEP_BOOT"
ANSWER = "tokensweep-answer:"
# Below Linux's ephemeral range, from which an outgoing connection could take a port during a long boot.
_PORTS = range(10000, 32000)


def survey(vendor: str, interface: str | None) -> dict[str, Any]:
    gpus, driver = visible_gpus(vendor)
    addresses = [
        a.address for a in psutil.net_if_addrs().get(interface or "", []) if a.family == socket.AF_INET
    ]
    return {"gpus": msgspec.to_builtins(gpus), "driver": driver, "address": next(iter(addresses), None)}


def _is_free(port: int) -> bool:
    with socket.socket() as probe, contextlib.suppress(OSError):
        probe.bind(("", port))
        return True
    return False


def free_ports(spans: list[int], taken: list[int]) -> list[int]:
    """The first port of a free run of each length."""
    used, found = set(taken), []
    for span in spans:
        runs = (range(start, start + span) for start in random.SystemRandom().sample(_PORTS[:-span], 2000))
        run = next(run for run in runs if used.isdisjoint(run) and all(map(_is_free, run)))
        used.update(run)
        found.append(run[0])
    return found


def _members(mark: str) -> list[psutil.Process]:
    found: dict[int, psutil.Process] = {}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.pid not in found and process.environ().get(MARK) == mark:
                found |= {member.pid: member for member in (process, *process.children(recursive=True))}
    return list(found.values())


def owns_port(mark: str, port: int) -> bool:
    for process in _members(mark):
        with contextlib.suppress(psutil.Error):
            if any(
                c.status == psutil.CONN_LISTEN and c.laddr.port == port
                for c in process.net_connections("tcp")
            ):
                return True
    return False


def activity(mark: str) -> dict[str, int]:
    """Resident memory plus bytes read from storage, by process. Not CPU time: a deadlocked rank spins."""
    found = {}
    for process in _members(mark):
        with contextlib.suppress(psutil.Error):
            read = process.io_counters().read_bytes if hasattr(process, "io_counters") else 0
            found[str(process.pid)] = process.memory_info().rss + read
    return found


def doings(mark: str) -> str:
    lines = []
    for process in _members(mark):
        with contextlib.suppress(psutil.Error, OSError, subprocess.TimeoutExpired):
            command, times = " ".join(process.cmdline())[:300], process.cpu_times()
            lines.append(f"{process.pid} {process.status()} cpu={times.user + times.system:.1f}s {command}")
            for thread in sorted(Path(f"/proc/{process.pid}/task").glob("*"))[:64]:
                name, waits_in = (thread / "comm").read_text().strip(), (thread / "wchan").read_text()
                lines.append(f"    thread {thread.name} ({name}) waits in {waits_in}")
            if spy := shutil.which("py-spy"):
                argv = [spy, "dump", "--nonblocking", "--pid", str(process.pid)]
                lines.append(
                    subprocess.run(argv, capture_output=True, text=True, timeout=10, check=False).stdout
                )
    return redact("\n".join(lines))


if __name__ == "__main__":
    question = {function.__name__: function for function in (survey, free_ports, owns_port, activity, doings)}
    print(ANSWER + json.dumps(question[sys.argv[1]](*json.loads(sys.argv[2]))))
