"""Home's side of a job: takes free hosts, starts the job on the first, and brings its evidence home."""

import contextlib
import os
import random
import ssl
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from tokensweep.errors import Fault
from tokensweep.files import cache_root, write_json
from tokensweep.launch.ssh import disk, fabric, relay, resident
from tokensweep.launch.ssh.agent import Agent, user_of
from tokensweep.launch.ssh.allocation import VARIABLE, Member
from tokensweep.launch.ssh.host import Host, no_forwarding, on_each, refuse_twins
from tokensweep.launch.ssh.mirror import Lease, Mirror, lease_file, moved
from tokensweep.launch.stopping import Stopping
from tokensweep.source import PACKAGE
from tokensweep.store.cache.environments import interpreter_of, site_packages
from tokensweep.store.cache.locks import try_lock
from tokensweep.store.jobs import Job, JobSpec
from tokensweep.store.layout import RESULTS

Say = Callable[[str], None]

_WAIT_AGAIN_S = 120
# These name files of this machine.
_NOT_FORWARDED = ("LD_LIBRARY_PATH", "LD_PRELOAD", "PYTHONPATH")


def forwarded(job_spec: JobSpec) -> dict[str, str]:
    """Of this shell, hosts get the variables that change figures, and the secrets that the recipe uses."""
    names = {name for shell in job_spec.shell.values() for name in shell} - {*_NOT_FORWARDED}
    for server in job_spec.servers.values():
        names.update(server.secrets, dict(server.references))
        # A server that we boot gets a key of its own, and has no use for the user's key to OpenAI.
        if not server.processes or server.api_key_env != "OPENAI_API_KEY":
            names.add(server.api_key_env)
    return {name: os.environ[name] for name in sorted(names) if name in os.environ}


def authorities(job_spec: JobSpec) -> dict[str, str]:
    """The file of certificates that this machine trusts, by its variable. The hosts' Python knows of none."""
    secure = any(server.url.lower().startswith("https:") for server in job_spec.servers.values())
    file = secure and ssl.get_default_verify_paths().cafile
    return {"SSL_CERT_FILE": os.path.realpath(file)} if file else {}


@contextlib.contextmanager
def _free_hosts(job: Job, job_spec: JobSpec, stopping: Stopping, say: Say) -> Iterator[list[Agent]]:
    """All that the job needs or none, so that two jobs never wait for each other."""
    site, needed = job_spec.site, max(server.nodes for server in job_spec.servers.values())
    assert site.ssh
    names, said_s = list(site.ssh.hosts), -float("inf")
    with contextlib.ExitStack() as connections:
        agents: dict[str, Agent] = {}

        def holder(name: str, held: contextlib.ExitStack) -> str | None:
            # Asking a host costs it some work, so one that this run is measuring on is not asked.
            with contextlib.ExitStack() as trial:
                if not trial.enter_context(try_lock(job.run.state / f"host-{name}.lock")):
                    return "this run"
                if name not in agents:
                    host = connections.enter_context(Host(name, site))
                    agents[name] = connections.enter_context(Agent(host, python=job_spec.python))
                if not (other := agents[name].try_lock(f"run {job.run.folder.name}")):
                    held.enter_context(trial.pop_all())
                return other

        while True:
            with contextlib.ExitStack() as held:
                taken: list[Agent] = []
                busy = []
                for name in (name for name in list(names) if len(taken) < needed):
                    try:
                        if other := holder(name, held):
                            busy.append(f"{name}, held by {other}")
                        else:
                            taken.append(agents[name])
                    except Fault as fault:
                        names.remove(name)
                        if len(names) < needed:
                            raise
                        say(f"going on without {name}: {fault.message}")
                if len(taken) == needed:
                    for spare in (agent for agent in agents.values() if agent not in taken):
                        spare.__exit__()
                    yield taken
                    return
                on_each(lambda agent: agent.ask(resident.unlock), taken)
            if time.monotonic() > said_s + _WAIT_AGAIN_S:
                said_s = time.monotonic()
                say(f"waiting for {'; '.join(busy)}")
            stopping.check()
            time.sleep(random.uniform(0.3, 0.7))


def _join(agents: list[Agent], say: Say) -> list[Member]:
    head, hosts = agents[0], [agent.host for agent in agents]
    if len(agents) == 1:
        return [Member(head.host.name)]
    refuse_twins(hosts)
    if len({host.facts.folder for host in hosts}) > 1:
        found = ", ".join(f"{host.facts.folder} on {host.name}" for host in hosts)
        raise Fault("host_failed", f"A job's hosts have {found}. Set `ssh.folder` to one absolute path.")
    own = {agent.host.name: [fabric.Link(*link) for link in agent.ask(fabric.links)] for agent in agents}
    chosen = dict(zip(agents, fabric.choose(own, head.host.site.interface), strict=True))
    greetings = {agent: os.urandom(8).hex() for agent in agents}
    places = [(link.ip, agent.ask(fabric.greet, link.ip, greetings[agent])) for agent, link in chosen.items()]
    for caller, heard in zip(
        agents, on_each(lambda agent: agent.ask(fabric.greetings, places), agents), strict=True
    ):
        for (agent, link), said in zip(chosen.items(), heard, strict=True):
            if said != greetings[agent]:
                raise Fault(
                    "wrong_address",
                    f"From {caller.host.name}, {link.ip} does not reach {agent.host.name}, which has it on "
                    f"{link.interface} ({said[:60]!r}). Another machine has that address, or a firewall "
                    "is in the way. Correct that, or name another `interface` in the site.",
                )
    members = [Member(agent.host.name, link.ip, link.interface) for agent, link in chosen.items()]
    say(f"joined over {', '.join(f'{one.interface} ({one.address})' for one in members)}")
    sockets = head.ask(resident.socket_folder)
    for number, (agent, member) in enumerate(zip(agents[1:], members[1:], strict=True), 1):
        member.relay, between = f"{sockets}/{number}", agent.host.sockets / "relay"
        agent.ask(relay.listen, listening := f"{agent.ask(resident.socket_folder)}/relay")
        agent.host.forward("-L", between, listening)
        head.host.forward("-R", member.relay, between)
        if not head.ask(relay.answers, member.relay):
            raise no_forwarding(member.name)
    return members


def _lease(job: Job, job_spec: JobSpec, agents: list[Agent]) -> Mirror:
    head = agents[0].host
    folder = f"{head.facts.folder}/jobs/{job.name}-{os.urandom(4).hex()}"
    # The cache may be named through a link, and some assets are not.
    cache = cache_root(job_spec.site.cache)
    places = {str(name): head.place(cache) for name in (cache.resolve(), cache)}
    places |= {path: head.place(path) for path in job_spec.sent}
    package = site_packages(Path(agents[0].python).parents[1], interpreter_of(job_spec.site)) / PACKAGE.name
    places |= {
        str(PACKAGE): str(package),
        str(job.run.folder.absolute()): f"{folder}/{RESULTS}/{job.run.folder.name}",
    }
    lease = Lease(hosts=[agent.host.name for agent in agents], folder=folder, places=places)
    write_json(lease_file(job), lease)
    return Mirror(job, lease)


def _make_ready(agent: Agent, mirror: Mirror) -> None:
    folder, doing = agent.host.facts.folder, "Making the job's folder"
    if left := agent.ask(resident.end_leftovers, f"{folder}/jobs", "*", agent.host.facts.runtime):
        remedy = "It is stuck in a driver. Restart the host, or remove it from `ssh.hosts`"
        raise Fault(
            "gpus_occupied",
            f"Process {left[0]} of an earlier job on {agent.host.name} does not end. {remedy}.",
        )
    agent.ask(disk.keep, folder, {mirror.lease.folder: None}, user_of(lease_file(mirror.job)), doing=doing)
    agent.ask(disk.put, {}, [mirror.remote_job], doing=doing)


def _follow(agents: list[Agent], mirror: Mirror, stopping: Stopping, tell: Say) -> int:
    """Returns the job's exit code."""
    head, offset, seen = agents[0], 0, ""
    log, journal = mirror.remote_log, f"{mirror.remote_job}/{mirror.job.journal_file.name}"
    lost: Fault | None = None
    while True:
        code, lines, offset, state = head.ask(resident.news, log, offset, journal, seen)
        tell(mirror.at_home(lines))
        for other in () if lost else agents[1:]:
            try:
                other.ask(os.getpid)
            except Fault as fault:
                lost = fault
        if code is not None:
            if code < 0:
                how = f"was killed by signal {-code}. Run the same command to continue"
                lost = lost or Fault("interrupted", f"The job on {head.host.name} {how}.")
            finish(agents[:1] if lost else agents, mirror, lost=bool(lost))
            if lost:
                raise lost
            return code
        if lost or stopping.requested():
            head.ask(resident.stop_job)
        if state != seen:
            seen = state
            mirror.collect(head)


def finish(agents: list[Agent], mirror: Mirror, *, lost: bool) -> None:
    """Ends what is left of the job on these hosts, collects its evidence, and removes its folder."""
    folder = Path(mirror.lease.folder)

    def clear(agent: Agent) -> None:
        host = agent.host
        # A stopped container may also be one that another sweep is about to start.
        runtime = host.facts.runtime if lost and not agent.try_lock("clearing up") else ""
        if left := agent.ask(resident.end_leftovers, str(folder.parent), folder.name, runtime):
            raise Fault(
                "gpus_occupied", f"Process {left[0]} on {host.name} has not ended. It is stuck in a driver."
            )
        # Only the host that started the job has its log, whatever that host is now called.
        if agent.ask(os.path.exists, mirror.remote_log):
            mirror.collect(agent, last=True, lost=lost)
        agent.ask(disk.remove, host.facts.folder, [str(folder)])

    on_each(clear, agents)
    if len(agents) == len(mirror.lease.hosts):
        mirror.close()


def dispatch(job: Job, job_spec: JobSpec, stopping: Stopping, say: Say, tell: Say) -> int:
    """Returns the job's exit code. `tell` gets the job's own lines."""
    with _free_hosts(job, job_spec, stopping, say) as agents:
        head = agents[0]
        say(f"job {job.name} runs on {', '.join(agent.host.name for agent in agents)}")
        members = _join(agents, say)
        mirror = _lease(job, job_spec, agents)
        on_each(lambda agent: _make_ready(agent, mirror), agents)
        mirror.send(head, job_spec)
        script = f"{mirror.lease.places[str(PACKAGE)]}/bundle/scripts/serve.py"
        argv = [head.python, "-I", script, f"{mirror.remote_job}/{job.spec_file.name}"]
        env = forwarded(job_spec) | {VARIABLE: msgspec.json.encode(members).decode()}
        env |= moved(authorities(job_spec), mirror.lease.places)
        head.ask(resident.start_job, argv, env, mirror.lease.folder, mirror.remote_log)
        return _follow(agents, mirror, stopping, tell)
