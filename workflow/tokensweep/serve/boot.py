"""Brings a fleet to the point where it has answered a real completion."""

import contextlib
import socket
import time
from collections.abc import Callable
from functools import partial
from itertools import groupby
from urllib.parse import urlsplit

from tokensweep.client.http import fetch
from tokensweep.client.probe import Facts, probe
from tokensweep.engines.readiness import holds
from tokensweep.errors import Fault
from tokensweep.files import write_text
from tokensweep.process.supervised import Supervised
from tokensweep.run.capture import Target
from tokensweep.run.plan import Probe
from tokensweep.serve import node as on_node
from tokensweep.serve.fleet import Fleet
from tokensweep.serve.progress import Progress
from tokensweep.serve.stopping import Stop, Stopping

_POLL_S = 0.1
_PROBE_TIMEOUT_S = 5
# The first completion may compile kernels.
_COMPLETION_TIMEOUT_S = 120
_ENDPOINT_PATIENCE_S = 10
_RECOVERY_S = 3
_STALL_S = 900
_MOST_STRANGERS = 5


def _listening(url: str) -> bool:
    address = urlsplit(url)
    with (
        contextlib.suppress(OSError),
        socket.create_connection((address.hostname, address.port or 80), 2) as link,
    ):
        # TCP lets a socket connect to itself, when it draws the port that it asks for.
        return bool(link.getsockname() != link.getpeername())
    return False


def _succeeded(child: Supervised) -> bool:
    return child.poll() == 0


class Boot:
    def __init__(self, fleet: Fleet, stopping: Stopping, say: Callable[[str], None]) -> None:
        self.fleet, self._stopping, self._say = fleet, stopping, say
        server = self.server = fleet.server
        self.target = Target(
            url=fleet.bind(server.url),
            model=fleet.bind(server.served_name),
            api_key_env=server.api_key_env,
            headers=server.headers,
            metrics_urls=[fleet.bind(url) for url in server.metrics_urls],
        )
        self._stall_s = server.stall_timeout_s or _STALL_S
        self._progress = Progress(self._stall_s, lambda: fleet.nodes.ask_all(on_node.activity, fleet.mark))
        self._began_s = self._said_s = time.monotonic()
        self._timeout_s = server.boot_timeout_s if server.processes else _ENDPOINT_PATIENCE_S
        self._owned = not server.processes
        self._strangers = 0
        self._detail = ""

    def run(self) -> Facts:
        self._start_stages()
        self._until("its port to open", self._port_is_ours)
        self._until("a completion", self._completes)
        return self._facts

    def _start_stages(self) -> None:
        in_order = sorted(self.server.processes, key=lambda process: process.stage)
        for _, stage in groupby(in_order, key=lambda process: process.stage):
            for process, child in [(process, self.fleet.start(process)) for process in stage]:
                if process.once:
                    self._until(f"{process.name} to finish", partial(_succeeded, child))
                for condition in process.probes:
                    self._until(process.name, partial(self._holds, condition))

    def _until(self, what: str, ready: Callable[[], bool]) -> None:
        while True:
            self._stopping.check()
            self.fleet.check("boot_failed")
            if ready():
                return
            now = time.monotonic()
            if now - self._began_s > self._timeout_s:
                event = f"The server was not ready after {self._timeout_s:g} s (`server.boot_timeout`)"
                if not self.server.processes:
                    raise Fault("endpoint_unavailable", f"{self.target.url} does not answer. {self._detail}")
                raise self._stuck("boot_timeout", event, what)
            if self._progress.stalled(self.fleet.logs()):
                event = f"The boot stood still for {self._stall_s:g} s (`server.stall_timeout`)"
                raise self._stuck("boot_stalled", event, what)
            if now - self._said_s > 60:
                self._said_s = now
                self._say(f"booting for {(now - self._began_s) / 60:.0f} min, waiting for {what}")
            # Slower as the boot wears on: each poll is a line in some engines' logs.
            time.sleep(min(1.0, _POLL_S + (now - self._began_s) / 100))

    def _stuck(self, reason: str, event: str, what: str) -> Fault:
        nodes, path = self.fleet.nodes, self.fleet.folder / "processes.txt"
        doings = zip(nodes.names, nodes.ask_all(on_node.doings, self.fleet.mark), strict=True)
        write_text(path, "".join(f"== {name}\n{text}\n" for name, text in doings))
        return self.fleet.fault(
            reason,
            f"{event}, waiting for {what}{self._detail and ': '}{self._detail.rstrip('.')}. What each "
            f"process was doing: {path}",
        )

    def _port_is_ours(self) -> bool:
        if not self._owned and _listening(self.target.url):
            port = int(self.fleet.values["port"])
            if not self.fleet.nodes.ask(self.server.ports[""], on_node.owns_port, self.fleet.mark, port):
                self.fleet.check("boot_failed")
                self._strangers += 1
                # Not at the first sight: a process that is starting or ending may not be seen for what it is.
                if self._strangers < _MOST_STRANGERS:
                    return False
                raise Fault(
                    "foreign_listener",
                    f"Port {port} is held by a process that this job did not start. It was neither measured "
                    "nor stopped. If the command starts a container, use `server.image` instead; else run "
                    "again.",
                )
            self._owned = True
        return self._owned

    def _holds(self, condition: Probe) -> bool:
        url = self.fleet.bind(condition.url)
        if urlsplit(url).netloc == urlsplit(self.target.url).netloc and not self._port_is_ours():
            return False
        if url.startswith("tcp://"):
            return _listening(url)
        with contextlib.suppress(OSError, Fault):
            return holds(condition, *fetch(url, timeout_s=_PROBE_TIMEOUT_S))
        return False

    def _probe(self) -> Facts:
        with self._stopping.interruptible():
            timeout_s = 2 if self._stopping.requested() else _COMPLETION_TIMEOUT_S
            return probe(self.target, min(timeout_s, self.server.boot_timeout_s))

    def death(self) -> Fault | None:
        """Once the server has been ready: why it is no longer fit to be measured."""
        try:
            self.fleet.check("server_died")
            if self.server.url:
                self._check_answers()
        except Fault as fault:
            return fault
        return None

    def _check_answers(self) -> None:
        """Some refusals are allowed: a server that sheds a share of its requests is alive."""
        deadline = time.monotonic() + _RECOVERY_S
        while True:
            try:
                self._probe()
                return
            except Stop:
                # Slurm signals the server at the same moment, so it may be going down: ask once more.
                self._probe()
                return
            except Fault as fault:
                self.fleet.check("server_died")
                if time.monotonic() > deadline:
                    event = f"The server stopped answering: {fault.message.rstrip('.')}"
                    raise self.fleet.fault("server_unresponsive", event) from None
            time.sleep(_POLL_S)

    def _completes(self) -> bool:
        try:
            self._facts = self._probe()
        except Fault as fault:
            if fault.reason != "not_ready":
                raise
            self._detail = fault.message
            return False
        return True
