"""The hosts' part of `prepare`: they must be fit, rid of earlier jobs, and have all of this one."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from tokensweep.errors import Fault
from tokensweep.launch.ssh import disk
from tokensweep.launch.ssh.agent import Agent, say, user_of
from tokensweep.launch.ssh.dispatch import authorities, finish
from tokensweep.launch.ssh.environment import Environment, environment
from tokensweep.launch.ssh.host import Host, connected, on_each
from tokensweep.launch.ssh.mirror import mirror_of
from tokensweep.launch.ssh.transfer import Parcel, require_runtime, send
from tokensweep.spec.site import Site
from tokensweep.store.cache.cache import Cache
from tokensweep.store.cache.environments import interpreter_of
from tokensweep.store.cache.locks import try_lock
from tokensweep.store.jobs import Job, JobSpec, jobs_of
from tokensweep.store.plan import Server

_TEARDOWN_S = 180
_JOB_BYTES, _ENVIRONMENT_BYTES = 1e8, 1e9


def check_fit(host: Host, needs_runtime: bool) -> None:
    if (found := host.facts.architecture) != (planned := interpreter_of(host.site).architecture):
        remedy = f"Set `architecture: {found}` in the site, and keep hosts of other kinds in another"
        raise Fault("wrong_architecture", f"{host.name} is {found}, and the site is {planned}. {remedy}.")
    if needs_runtime:
        require_runtime(host)
    if (free := int(host.facts.free_kb) * 1024) < _JOB_BYTES + _ENVIRONMENT_BYTES * (not host.facts.python):
        raise host.full(f"A job ({free / 1e6:,.0f} MB are free)")


def refuse_unfit(site: Site, servers: Iterable[Server]) -> None:
    processes = [process for server in servers for process in server.processes]
    if ranked := [process.name for process in processes if process.span * process.tasks > 1]:
        raise Fault("needs_slurm", f"{ranked[0]} is launched through MPI, which needs a Slurm site.")
    with connected(site) as hosts:
        for host in hosts:
            check_fit(host, any(process.image for process in processes))


@contextlib.contextmanager
def agents_on(hosts: Sequence[Host], brought: Environment | None) -> Iterator[list[Agent]]:
    with contextlib.ExitStack() as stack:
        yield on_each(lambda host: stack.enter_context(Agent(host, brought)), hosts)


def recover(job: Job, patience_s: float = _TEARDOWN_S, site: Site | None = None) -> None:
    """Of a job that was cut off. With the `site` as it now is, its hosts may have other names, or be gone."""
    with try_lock(job.folder / ".lock", patience_s) as locked:
        if not locked:
            raise Fault("job_alive", f"Job {job.name} is still tearing down. Try again.")
        if not (mirror := mirror_of(job)):
            return
        lease = mirror.lease
        with (
            connected(site) if site else connected(job.job_spec().site, lease.hosts) as hosts,
            # One that has lost its folder has nothing left to collect.
            agents_on([host for host in hosts if host.facts.python], None) as agents,
        ):
            holding = [agent for agent in agents if agent.ask(os.path.isdir, lease.folder)]
            finish(holding, mirror, lost=True)
        if mirror_of(job):
            mirror.close()
        if not holding:
            say(f"No host has job {job.name} any more. Points that had not come home are measured again.")


def _local_paths(job_spec: JobSpec, named: Iterable[str]) -> set[Path]:
    """What lies in one of the site's `mounts` is the hosts' own."""
    paths = {*named, *(path for pins in job_spec.pins.values() for path in pins)}
    paths.update((job_spec.search and job_spec.search.inputs) or ())
    paths.update(authorities(job_spec).values())
    mounted = [mount.split(":")[":" in mount] for mount in job_spec.site.mounts]
    found = {Path(path) for path in paths if path.startswith("/")}
    return {path for path in found if path.exists() and not any(map(path.is_relative_to, mounted))}


@contextlib.contextmanager
def supplying(job: Job, job_spec: JobSpec, cache: Cache, named: Iterable[str]) -> Iterator[None]:
    brought = environment(cache)
    yield
    with connected(job_spec.site) as hosts, agents_on(hosts, brought) as agents:
        for earlier in filter(mirror_of, jobs_of(job.run)):
            say(f"Collecting what job {earlier.name} finished before it was cut off")
            recover(earlier, site=job_spec.site)
        _deliver(job, job_spec, cache, _local_paths(job_spec, named), brought, agents)
    job_spec.python = str(brought.python)


def _deliver(
    job: Job, job_spec: JobSpec, cache: Cache, paths: set[Path], brought: Environment, agents: list[Agent]
) -> None:
    assets = [(name, Path(path)) for own in job_spec.assets.values() for name, path in own.items()]
    archives = {path for name, path in assets if name.partition(":")[0] == "image" and path.suffix == ".tar"}
    # Only a search builds from the other entries, as it goes.
    parts = {part for _, path in assets for part in path.parts}
    named = [entry for entry in cache.used if job_spec.search or entry.parent.name in parts]
    entries = sorted({*brought, *named} - {archive.parent for archive in archives})
    parcels = [Parcel.of(entry, in_cache=True) for entry in entries] + list(
        map(Parcel.of, sorted(paths - archives))
    )
    send(agents, parcels, archives, user := user_of(job.run.pins))
    job_spec.sent = sorted(
        map(str, paths | {path for path in archives if not path.is_relative_to(cache.entries.root)})
    )
    for own in job_spec.assets.values():
        # Links were copied as the files that they name.
        for name in [name for name in own if name.startswith("linked:")]:
            del own[name]
    # A search looks entries up in its job. Compile caches are made on the hosts.
    manifests = [entry.with_name("entry.json") for entry in cache.used] * bool(job_spec.search)
    kinds = ("compile_cache", "mount:compiled")
    compiled = [cache.entries.root / "compiled" / path.name for name, path in assets if name in kinds]

    def note(agent: Agent) -> None:
        host = agent.host
        files = {host.place(file): file.read_text(encoding="utf-8") for file in manifests}
        agent.ask(disk.put, files, list(map(host.place, compiled)))
        agent.ask(disk.keep, host.facts.folder, dict.fromkeys(map(host.place, compiled)), user)

    on_each(note, agents)
