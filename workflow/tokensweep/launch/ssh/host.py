"""One connection to one host, through the user's own OpenSSH, which ends with this process."""

import contextlib
import errno
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from tokensweep.errors import Fault
from tokensweep.launch.containers.runtimes import runtime_named
from tokensweep.launch.host_lock import HOLDER
from tokensweep.process import Supervised
from tokensweep.spec.site import Site

T = TypeVar("T")
A = TypeVar("A")

_CONNECT_S = 15
_FACTS = "tokensweep-facts\n"
# For `sh`, since our Python may not be there yet. $1 is the folder, and $2 the container runtime.
# A machine is a running kernel and a network: clones share their machine-id, and containers their kernel.
_PROBE = (
    'cd && { test -d "$1" || (umask 077; mkdir -p "$1"); } && cd "$1" && test -w . || exit; '
    f"echo {_FACTS.strip()}; pwd -P; uname -m; "
    'echo "$(cat /proc/sys/kernel/random/boot_id) $(readlink /proc/self/ns/net)"; '
    'echo "$(command -v "$2")"; echo "$(cat python.txt 2>/dev/null)"; '
    f"echo \"$(sed -n '/.*@{HOLDER}/{{s///p;q;}}' /proc/net/unix)\"; "
    "df -Pk . | { read -r _; read -r disk _ _ free _; echo $disk; echo $free; }"
)


class Facts(NamedTuple):
    folder: str
    architecture: str
    machine: str
    # Empty where there is none: the runtime's path, the Python that was last brought, and who has the GPUs.
    runtime: str
    python: str
    holder: str
    # Of the folder: its file system, as `df` names it, and the room there.
    disk: str
    free_kb: str


class Host:
    """Its name may be the site's `build_host`, or any other that the user's configuration knows."""

    facts: Facts

    def __init__(self, name: str, site: Site) -> None:
        assert site.ssh
        self.name, self.site, self.settings = name, site, site.ssh
        self._ssh = ["ssh", *["-F", str(site.ssh.config)] * bool(site.ssh.config)]
        self._master: Supervised | None = None

    def __enter__(self) -> Self:
        try:
            self.connect()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if self._master:
            self._master.stop()

    @property
    def is_connected(self) -> bool:
        return self._master is not None and self._master.poll() is None

    def _key_checking(self) -> str:
        """A user who lets new keys in keeps that. A changed key is refused whatever they have set."""
        shown = subprocess.run([*self._ssh, "-G", self.name], capture_output=True, text=True, check=False)
        lenient = re.search("^stricthostkeychecking (false|no|off|accept-new)$", shown.stdout, re.M)
        return f"-oStrictHostKeyChecking={'accept-new' if lenient else 'yes'}"

    def connect(self) -> None:
        if self.is_connected:
            return
        for program in ("ssh", "rsync"):
            if not shutil.which(program):
                raise Fault(
                    "program_not_found", f"An `ssh` site needs {program} on this machine. Install it."
                )
        self.sockets = Path(tempfile.mkdtemp(prefix="tokensweep-"))
        self._ssh_master = ["-S", str(control := self.sockets / "control")]
        timeout_s = self.settings.timeout
        options = ["-M", "-N", "-oControlPersist=no", "-oBatchMode=yes", "-oClearAllForwardings=yes"]
        options += ["-oRemoteCommand=none", "-oLogLevel=ERROR", self._key_checking()]
        options += [f"-oConnectTimeout={min(timeout_s, _CONNECT_S)}", "-oServerAliveCountMax=3"]
        options.append(f"-oServerAliveInterval={max(timeout_s // 4, 1)}")
        with (log := self.sockets / "log").open("w+", errors="replace") as said:
            argv = [*self._ssh, *self._ssh_master, *options, self.name]
            self._master = Supervised(argv, log, cleanup=["rm", "-rf", str(self.sockets)])
            while not control.exists():
                if not self.is_connected:
                    raise self._refusal(said.read())
                time.sleep(0.005)
        folder = (
            self.settings.folder.removeprefix("~").lstrip("/") if self.settings.folder[0] == "~" else None
        )
        runtime = runtime_named(self.site.container).PROGRAM
        probe = ["sh", "-c", _PROBE, "sh", self.settings.folder if folder is None else f"./{folder}", runtime]
        noise, _, facts = self.run(probe, f"Writing to {self.settings.folder} (`ssh.folder`)").partition(
            _FACTS
        )
        if noise:
            remedy = "That breaks rsync. Have its shell print only when it is interactive"
            raise Fault("host_failed", f"{self.name} prints {noise.strip()[:80]!r} at every login. {remedy}.")
        self.facts = Facts(*facts.splitlines())

    def _refusal(self, said: str) -> Fault:
        name, ssh = self.name, shlex.join([*self._ssh, self.name])
        why = "; ".join([line.strip(" .") for line in said.splitlines() if line.strip()][-2:])
        if re.search("IDENTIFICATION HAS CHANGED|[Hh]ost key for .* has changed", said):
            return Fault(
                "host_key_refused",
                f"{name} has another host key than the one on record. If it was reinstalled, remove the old "
                f"key with `ssh-keygen -R`, and accept the new one with `{ssh}`. If not, the name now "
                "reaches another machine.",
            )
        if "Host key verification failed" in said:
            remedy = f"Check and accept it once, with `{ssh}`"
            return Fault("host_key_refused", f"{name} has a host key that is not on record. {remedy}.")
        if re.search("Permission denied|Too many authentication", said):
            remedy = f"Use `ssh-add` or `ssh-copy-id`, until `{ssh}` asks for nothing"
            return Fault("host_unreachable", f"{name} refuses the login ({why}). {remedy}.")
        remedy = f"Check it with `{ssh}`, or remove it from the site's `ssh.hosts`"
        return Fault("host_unreachable", f"{name} cannot be reached ({why}). {remedy}.")

    def fault(self, doing: str, said: str) -> Fault:
        """Of a command that failed there."""
        if re.search("no space left|quota exceeded", said, re.I):
            return self.full(doing)
        if self._master and self._master.wait(0.5) is not None:
            remedy = "No finished point is lost. Run the same command once the host is back"
            return Fault("host_lost", f"The connection to {self.name} was lost. {remedy}.")
        return Fault(
            "host_failed", f"{doing} failed on {self.name}: {said.strip()[-600:] or 'it said nothing'}"
        )

    def full(self, doing: str) -> Fault:
        remedy = (
            "Run `tokensweep cache prune --site NAME`, free some room, or set `ssh.folder` to a larger disk"
        )
        return Fault("disk_full", f"{doing} needs more room than the disk of {self.name} has. {remedy}.")

    @property
    def _shell(self) -> list[str]:
        # A command never connects by itself, so it cannot reach another machine than the one that was probed.
        alone = ["-oControlMaster=no", "-oProxyCommand=false", "-oClearAllForwardings=yes"]
        return [*self._ssh, *self._ssh_master, "-T", "-oRemoteCommand=none", *alone]

    def command(self, argv: Sequence[str]) -> list[str]:
        """The words that run `argv` there, with this side's input and output."""
        return [*self._shell, self.name, f"exec {shlex.join(argv)}"]

    def start(self, argv: Sequence[str], **streams: Any) -> "subprocess.Popen[bytes]":
        # A session of its own, so that Ctrl-C leaves the connection up for tearing down.
        return subprocess.Popen(self.command(argv), start_new_session=True, **streams)

    def run(self, argv: Sequence[str], doing: str, stdin: Any = subprocess.DEVNULL) -> str:
        """Returns its output. `doing` begins the message if it fails."""
        process = self.start(argv, stdin=stdin, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        output, said = (data.decode(errors="replace") for data in process.communicate())
        if process.returncode:
            raise self.fault(doing, said)
        return output

    def place(self, path: str | Path) -> str:
        """Where the host keeps its copy of a path of this machine."""
        return f"{self.facts.folder}/files{path}"

    def rsync(
        self, program: str, words: Sequence[str], doing: str, progress: Callable[[str], None] | None = None
    ) -> None:
        """`program` is the host's rsync. Among `words`, a path that starts with a colon is the host's."""
        argv = ["rsync", "--rsh", shlex.join(self._shell), f"--rsync-path={shlex.quote(program)}"]
        argv += ["--protect-args", "--recursive", "--times", "--perms", "--chmod=u+rwX"]
        argv += ["--info=progress2", "--no-inc-recursive"] * bool(progress)
        argv += [f"{self.name}{word}" if word[0] == ":" else word for word in words]
        streams: dict[str, Any] = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "errors": "replace",
        }
        said = []
        with subprocess.Popen(argv, stderr=subprocess.STDOUT, start_new_session=True, **streams) as process:
            for line in process.stdout or ():
                if progress and (share := re.search(r" (\d+%) +(\S+/s)", line)):
                    progress(f"{share[1]} at {share[2]}")
                else:
                    said.append(line)
        # 24 is for a file that vanished meanwhile, as a running job's drafts do.
        if process.returncode not in (0, 24):
            if words[-1][0] != ":" and "No space left" in "".join(said):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), words[-1])
            raise self.fault(doing, "".join(said))

    def forward(self, direction: str, listening: str | Path, target: str | Path) -> None:
        """Between two Unix sockets, with the flag `-L` or `-R`."""
        argv = ["ssh", "-F", os.devnull, *self._ssh_master, "-Oforward", direction, f"{listening}:{target}"]
        if subprocess.run([*argv, self.name], capture_output=True, check=False).returncode:
            raise no_forwarding(self.name)


def no_forwarding(name: str) -> Fault:
    remedy = "Leave AllowStreamLocalForwarding and AllowTcpForwarding on in its sshd_config"
    return Fault("host_failed", f"{name} forwards no sockets, which a job on several hosts needs. {remedy}.")


def on_each(work: Callable[[A], T], items: Iterable[A]) -> list[T]:
    """In parallel. The first failure is raised once all have ended, and Ctrl-C at once."""
    pool = ThreadPoolExecutor(64)
    try:
        wait(futures := [pool.submit(work, item) for item in items])
    finally:
        pool.shutdown(wait=False)
    return [future.result() for future in futures]


@contextlib.contextmanager
def connected(site: Site, names: Sequence[str] = ()) -> Iterator[list[Host]]:
    """To `names`, or else to the site's hosts."""
    assert site.ssh
    with contextlib.ExitStack() as stack:
        hosts = [Host(name, site) for name in names or site.ssh.hosts]
        stack.callback(on_each, Host.__exit__, hosts)
        on_each(Host.connect, hosts)
        refuse_twins(hosts)
        yield hosts


def refuse_twins(hosts: Sequence[Host]) -> None:
    seen: dict[str, str] = {}
    for host in hosts:
        if (first := seen.setdefault(host.facts.machine, host.name)) != host.name:
            remedy = "Correct the address of one, or remove it from the site's `ssh.hosts`"
            raise Fault("same_host", f"{first} and {host.name} reach the same machine. {remedy}.")
        # Only a network file system is named `server:/path`. Each host would delete the other's drafts.
        place = f"{host.facts.folder} on {host.facts.disk}"
        if ":/" in host.facts.disk and (first := seen.setdefault(place, host.name)) != host.name:
            remedy = "Set `ssh.folder` to a path on each host's own disk"
            raise Fault("same_host", f"{first} and {host.name} share {place}. {remedy}.")
