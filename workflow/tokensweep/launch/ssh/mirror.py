"""A job's own copy of its run's folder on a host: what goes there, and how what is made there comes home."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from tokensweep.errors import Fault
from tokensweep.files import Stored, aside, read_json, sync, write_json, write_text
from tokensweep.launch.ssh.agent import Agent
from tokensweep.store import evidence
from tokensweep.store.cache.pins import Pins
from tokensweep.store.evidence import RECORD, Attempt, Record
from tokensweep.store.jobs import Job, JobSpec
from tokensweep.store.layout import RESULTS
from tokensweep.store.search_state import state_of

# Drafts, locks, the state of services, and what home writes for itself.
_STAYS = (".*.tmp", ".lock*", "/@pins/.*", "/@jobs/*/boot-*/*/", "/@jobs/*/serve.log", "/@jobs/*/served")


class Lease(Stored, kw_only=True):
    """At home, from before a job is started until all that it made has been collected."""

    hosts: list[str]
    # The job's working folder on them.
    folder: str
    # From paths at home to the hosts'.
    places: dict[str, str]


def moved(value: Any, places: Mapping[str, str]) -> Any:
    """JSON data in which every path in or under one of `places` has its new name, also inside a text."""
    longest_first = "|".join(map(re.escape, sorted(places, key=len, reverse=True)))
    pattern = re.compile(rf"(?:(?<![\w./-])|(?<=://))({longest_first})(?![\w-]|\.\w)")

    def walk(item: Any) -> Any:
        if isinstance(item, dict):
            return {walk(key): walk(inner) for key, inner in item.items()}
        if isinstance(item, list):
            return list(map(walk, item))
        return pattern.sub(lambda match: places[match[1]], item) if isinstance(item, str) else item

    return walk(value)


def _link(source: str | Path, target: str | Path) -> None:
    """rsync and tokensweep replace files by renaming, so two folders can share one."""
    Path(target).parent.mkdir(parents=True, exist_ok=True)
    os.link(source, draft := aside(Path(target)))
    draft.replace(target)
    draft.unlink(missing_ok=True)


def lease_file(job: Job) -> Path:
    return job.folder / ".hosts" / "lease.json"


class Mirror:
    def __init__(self, job: Job, lease: Lease) -> None:
        self.job, self.lease, self._own = job, lease, lease_file(job).parent.absolute()
        self.remote_run = f"{lease.folder}/{RESULTS}/{job.run.folder.name}"
        self.remote_job = f"{self.remote_run}/{job.folder.relative_to(job.run.folder)}"
        self.remote_log = f"{lease.folder}/log"
        self._back = {there: here for here, there in lease.places.items()}
        self._sent, self._received, self._filed = (self._own / name for name in ("sent", "received", "filed"))

    def at_home(self, value: Any) -> Any:
        return moved(value, self._back)

    def _needed(self, job_spec: JobSpec) -> Iterator[Path]:
        """Earlier attempts decide what is measured, and an eval or a search goes on from them."""
        run, points = self.job.run, list(job_spec.points)
        yield run.pins
        if search := job_spec.search:
            yield run.folder / search.folder
            points += (state := state_of(run.folder, search)).points
            for earlier in (Job(run, name) for name in state.jobs):
                yield from (earlier.journal_file, earlier.heartbeat)
        yield from map(run.raw, points)

    def send(self, agent: Agent, job_spec: JobSpec) -> None:
        for path in filter(Path.exists, self._needed(job_spec)):
            copy = self._sent / path.relative_to(self.job.run.folder)
            if path.is_dir():
                shutil.copytree(path, copy, copy_function=_link, dirs_exist_ok=True)
            else:
                _link(path, copy)
        order = json.loads(msgspec.json.encode(job_spec))
        # The site's paths are the hosts' own already, and a digest is known by a file's place and inode.
        order = moved(order, self.lease.places) | {"site": order["site"], "digests": {}}
        write_json(self._sent / self.job.spec_file.relative_to(self.job.run.folder), order)
        self._filed.touch()
        agent.rsync([f"{self._sent}/", f":{self.remote_run}/"], "Copying the job")

    def collect(self, agent: Agent, *, last: bool = False, lost: bool = False) -> None:
        """`lost` is for a job that lost a host or its home."""
        words = [f"--exclude={pattern}" for pattern in (*_STAYS, *["*.partial/"] * (not last))]
        words += [f"--exclude-from={self._filed}", f"--compare-dest={self._sent}", "--prune-empty-dirs"]
        agent.rsync([*words, f":{self.remote_run}/", f"{self._received}/"], "Collecting the job's evidence")
        attempts = set()
        for file in [
            path.relative_to(self._received) for path in self._received.rglob("*") if path.is_file()
        ]:
            if inside := [folder for folder in file.parents if evidence.ATTEMPT.fullmatch(folder.name)]:
                attempts.add(inside[-1])
            else:
                self._file(self._received / file, self.job.run.folder / file)
        for attempt in sorted(attempts):
            self._file_attempt(self._received / attempt, last, lost)

    def _file(self, file: Path, target: Path) -> None:
        if target.parent == self.job.run.pins and target.exists():
            return
        if file.suffix == ".json" and target.parent.parent != self.job.folder:
            write_json(target, self.at_home(json.loads(file.read_bytes())))
        else:
            _link(file, target)

    def _file_attempt(self, folder: Path, last: bool, lost: bool) -> None:
        target = self.job.run.folder / (relative := folder.relative_to(self._received))
        target.parent.mkdir(parents=True, exist_ok=True)
        if folder.suffix == ".partial":
            with contextlib.suppress(OSError):  # Only an eval has any use for it.
                folder.rename(target)
            return
        record = msgspec.convert(self.at_home(json.loads((folder / RECORD).read_bytes())), Record)
        # A server that failed may only have lost a host, which is known when the job has ended.
        if not record.completed and len(self.lease.hosts) > 1:
            if not last:
                return
            record.reason = "interrupted" if lost else record.reason
        # Hosts that start together each pin their own engine, and the first to come home counts.
        try:
            pins = Pins(self.job.run.pins)
            for name, value in record.provenance.pins.items():
                if not name.startswith("/") and pins.peek(name):
                    pins.hold(name, value)
        except Fault as fault:
            record.completed, record.reason, record.message = False, fault.reason, fault.message
        if altered := evidence.alteration(Attempt(folder, 0, record)):
            raise Fault("copy_differs", f"Evidence from {self.lease.hosts[0]} is damaged: {altered}.")
        known = evidence.attempts(target.parent, record.fingerprint)
        if all(attempt.record != record for attempt in known):
            for name in record.digests:
                sync(folder / name)
            write_json(folder / RECORD, record)
            if target.exists():
                target = target.with_name(f"{record.fingerprint}-{known[-1].number + 1}")
            folder.rename(target)
        escaped = re.sub(r"([*?\[\\])", r"\\\1", str(relative))
        write_text(self._filed, f"{self._filed.read_text(encoding='utf-8')}/{escaped}\n")
        shutil.rmtree(folder, ignore_errors=True)

    def close(self) -> None:
        shutil.rmtree(self._own)


def mirror_of(job: Job) -> Mirror | None:
    with contextlib.suppress(FileNotFoundError):
        return Mirror(job, read_json(lease_file(job), Lease))
    return None
