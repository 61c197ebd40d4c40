"""Three real hosts, each with its own network, processes, disk, sshd and Podman, and with no Python or rsync.

Home is a network namespace too, so nothing here reaches the internet: fill the cache first. The hosts are on
two networks: `lan` (10.1.0.N), which home is on, and `fabric` (10.2.0.N).
"""

import contextlib
import ctypes
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.launch import podman
from tests.sweeps import ROOT, wait_for
from tokensweep import marks
from tokensweep.launch.ssh.environment import environment
from tokensweep.launch.ssh.host import connected
from tokensweep.launch.ssh.supply import agents_on
from tokensweep.spec.site import Site
from tokensweep.store.cache.cache import Cache

NAMES = ("box1", "box2", "box3")
FOLDER = "/root/tokensweep"
_SEARCHED = f"{os.environ['PATH']}:/usr/sbin:/sbin"
# $0 is the host's disk, $1 its name, and the rest are folders of home that it must not see.
_BOOT = """
set -e
disk=$0; hostname "$1"; shift
for path in /run /dev/shm; do mount -t tmpfs none $path; done
mkdir /run/sshd /run/disk /run/cdi
mount --bind "$disk" /run/disk
cp /run/disk/etc/containers/gpus.json /run/cdi
for path in "$@"; do mount -t tmpfs none "$path" 2>/dev/null || true; done
for path in /root /etc/containers /var/tmp; do mount --bind /run/disk$path $path; done
mount --bind "$(mktemp -d -p /run/disk)" /tmp
for path in /usr/bin/rsync /usr/bin/ssh /usr/bin/python3.*; do
    [ ! -f $path ] || mount --bind /dev/null $path
done
exec catatonit -- /usr/sbin/sshd -D -e -f /root/sshd_config
"""
_SSHD = """
HostKey /root/host-key
AuthorizedKeysFile /root/authorized-keys
PidFile /run/sshd.pid
StrictModes no
UsePAM no
SetEnv CUDA_VISIBLE_DEVICES=0,1,2,3,4,5,6,7
"""
_CONTAINERS = {
    "storage.conf": '[storage]\ndriver="overlay"\nrunroot="/run/store"\ngraphroot="/root/store"\n',
    # crun refuses hybrid cgroups, and CI may have no systemd.
    "containers.conf": '[engine]\nruntime="runc"\ncgroup_manager="cgroupfs"\nevents_logger="none"\n'
    '[network]\nnetwork_config_dir="/root/networks"\n',
    # Eight GPUs that are nothing but names.
    "gpus.json": json.dumps(
        {
            "cdiVersion": "0.5.0",
            "kind": "nvidia.com/gpu",
            "devices": [{"name": str(i), "containerEdits": {"env": [f"GPU_{i}=given"]}} for i in range(8)],
        }
    ),
    "policy.json": '{"default": [{"type": "insecureAcceptAnything"}]}',
}


def why_not():
    absent = [name for name in ("sshd", "ssh", "rsync", "ip") if not shutil.which(name, path=_SEARCHED)]
    return podman.why_not() or (f"the SSH tests need {', '.join(absent)}" if absent else None)


def _run(*argv):
    done = subprocess.run(
        argv, env=os.environ | {"PATH": _SEARCHED}, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def _key(path):
    _run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path)
    return Path(f"{path}.pub").read_text()


def _pid_namespace(process):
    return Path(f"/proc/{process.pid}/ns/pid").readlink()


class Hosts:
    def __enter__(self):
        self.folder, self._first = Path(tempfile.mkdtemp(prefix="hosts-")), {}
        self.config = self.folder / "config"
        self._pins = self.folder / "pins"
        self.environment = environment(Cache(self._pins, Site(**self.site())))
        self._home = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; exec cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._home.stdout.readline()
        # The way into home's network, for a sweep or a command.
        self.prefix = ["nsenter", f"--target={self._home.pid}", "--net"]
        try:
            self._build()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _build(self):
        self.at_home("ip", "link", "set", "lo", "up")
        for network in ("lan", "fabric"):
            self.at_home("ip", "link", "add", network, "up", "type", "bridge")
        self.at_home("ip", "address", "add", "10.1.0.100/24", "dev", "lan")
        login, known, aliases = _key(self.folder / "key"), "", ""
        for number, name in enumerate(NAMES, 1):
            for path in ("root", "etc/containers", "var/tmp"):
                (self.folder / name / path).mkdir(parents=True)
            for file, text in _CONTAINERS.items():
                (self.folder / name / "etc/containers" / file).write_text(text)
            self.path(name, "/root/sshd_config").write_text(_SSHD)
            self.path(name, "/root/authorized-keys").write_text(login)
            known += f"10.1.0.{number} {_key(self.path(name, '/root/host-key'))}"
            aliases += f"Host {name}\n  HostName 10.1.0.{number}\n"
            self.boot(name)
        (self.folder / "known").write_text(known)
        shared = f"User root\n  IdentityFile {self.folder}/key\n  UserKnownHostsFile {self.folder}/known"
        self.config.write_text(f"{aliases}Host *\n  {shared}\n  IdentitiesOnly yes\n  IdentityAgent none\n")

    def site(self, hosts=NAMES, **ssh):
        """The keys of a site. An image from `tests.launch.podman` gets its programs through the mounts."""
        keys = {"hosts": list(hosts), "config": str(self.config)} | ssh
        return {"ssh": keys, "container": "podman", "mounts": ["/usr", FOLDER]}

    @contextlib.contextmanager
    def network(self, name=None):
        """Moves this thread, and what it starts, into that host's network meanwhile, or else home's."""
        setns, process = ctypes.CDLL(None).setns, self._init(name) if name else self._home
        with (
            Path("/proc/thread-self/ns/net").open() as own,
            Path(f"/proc/{process.pid}/ns/net").open() as other,
        ):
            assert setns(other.fileno(), 0) == 0
            try:
                yield
            finally:
                assert setns(own.fileno(), 0) == 0

    @contextlib.contextmanager
    def agents(self, names=NAMES):
        with (
            self.network(),
            connected(Site(**self.site(names))) as hosts,
            agents_on(hosts, self.environment) as agents,
        ):
            yield agents

    def at_home(self, *argv):
        return _run(*self.prefix, *argv)

    def run(self, name, *argv):
        return _run(*self.entering(name), *argv)

    def entering(self, name):
        """The words that run a command on that host, without SSH."""
        enter = ["nsenter", f"--target={self._init(name).pid}", "--net", "--mount", "--pid", "--uts", "--ipc"]
        return [*enter, "env", "-i", "HOME=/root", "PATH=/usr/bin:/usr/sbin"]

    def network_of(self, name):
        """The words that run a command with that host's sockets, and with home's files."""
        return ["nsenter", f"--target={self._init(name).pid}", "--net"]

    def path(self, name, path):
        """A path under the host's /root, as the test sees it."""
        return self.folder / name / str(path).lstrip("/")

    def _init(self, name):
        return wait_for(psutil.Process(self._first[name].pid).children)[0]

    def boot(self, name):
        isolated = ["unshare", "--net", "--mount", "--pid", "--uts", "--ipc", "--fork", "--mount-proc"]
        with (log := self.folder / f"{name}.log").open("w") as file:
            self._first[name] = subprocess.Popen(
                [*isolated, "--kill-child", "sh", "-c", _BOOT, self.folder / name, name, ROOT, sys.prefix],
                env={"PATH": _SEARCHED},
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            )
        wait_for(lambda: "listening" in log.read_text() or self._first[name].poll())
        assert self._first[name].poll() is None, log.read_text()
        self.run(name, "ip", "link", "set", "lo", "up")
        number = NAMES.index(name) + 1
        for subnet, network in enumerate(("lan", "fabric"), 1):
            # The same hardware address after a restart, or the others would go on using the old one.
            inside = [
                network,
                "address",
                f"02:00:00:00:0{subnet}:0{number}",
                "netns",
                str(self._init(name).pid),
            ]
            outside = [f"{network}-{name}", "up", "master", network]
            self.at_home("ip", "link", "add", *outside, "type", "veth", "peer", "name", *inside)
            self.run(name, "ip", "address", "add", f"10.{subnet}.0.{number}/24", "dev", network)
            self.run(name, "ip", "link", "set", network, "up")

    def power_off(self, name):
        """No peer is told."""
        for network in ("lan", "fabric"):
            self.at_home("ip", "link", "delete", f"{network}-{name}")
        self._init(name).kill()
        self._first.pop(name).wait()

    def set_link(self, name, *, up):
        """Between home and that host."""
        self.at_home("ip", "link", "set", f"lan-{name}", "up" if up else "down")

    def traffic(self, name):
        """The bytes that it has received and sent."""
        line = next(line for line in self.run(name, "cat", "/proc/net/dev").splitlines() if " lan:" in line)
        return int(line.split()[1]) + int(line.split()[9])

    def processes(self, name):
        """All but its init and sshd. By namespace: psutil skips the tree under an sshd that is ending."""
        init = self._init(name)
        inside = marks.living(lambda process: _pid_namespace(process) == _pid_namespace(init))
        found = set()
        for process in inside:
            with contextlib.suppress(psutil.NoSuchProcess):
                if process != init and not process.name().startswith("sshd"):
                    found |= {process, *filter(marks.is_alive, process.children(recursive=True))}
        return list(found)

    def containers(self, name):
        return self.run(name, "podman", "ps", "--all", "--quiet").split()

    def assert_nothing_left(self, *, but_folders=False):
        for name in NAMES:
            wait_for(lambda name=name: not (self.processes(name) or self.containers(name)), 90)
            assert but_folders or not any(self.path(name, FOLDER).glob("jobs/*"))

    def __exit__(self, *_):
        for name, first in self._first.items():
            if first.poll() is None:
                self._init(name).kill()
            first.wait()
        self._home.communicate()
        shutil.rmtree(self.folder, ignore_errors=True)
