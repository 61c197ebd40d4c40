"""What can go wrong between home and a host: no finished point is lost, and nothing is left."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.launch.ssh.hosts import FOLDER
from tests.launch.ssh.images import write_image
from tests.sweeps import Sweep, fixed, simulated, wait_for
from tokensweep.launch.ssh.host import Host

pytestmark = pytest.mark.slow

# Files on the hosts. The server waits to start while the first exists, and hangs on c2 while the second does.
HOLD, HANG = f"{FOLDER}/hold", f"{FOLDER}/hang"
UNTIL_SERVE = ("--until", "serve")
SHARING = """
import contextlib, sys
from tokensweep.launch.host_lock import take
with contextlib.ExitStack() as held:
    print(take(held, "one", whole=False), take(held, "two", whole=False), flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def hanging(ssh_sweep, hosts):
    """Writes a recipe of two points, served from a container."""

    def write(names=("box1",), timeout=60, **changes):
        ssh_sweep.site("boxes", **hosts.site(names, timeout=timeout))
        server = simulated(
            "--host", "{{ host }}", "--fault", "hang", "--fault-max-tokens", 17, "--fault-if", HANG
        )
        wait = f'touch {FOLDER}/booting; while [ -e {HOLD} ]; do sleep 0.1; done; exec "$@"'
        server["command"] = ["sh", "-c", wait, "sh", *server["command"]]
        server["image"] = str(write_image(ssh_sweep.folder / "engine.tar", [], 0))
        workload = fixed([1, 2], osl="{{ 17 if concurrency == 2 else 8 }}")
        ssh_sweep.recipe(server=server | changes, workloads={"w": workload}, power="off")
        for name in names:
            hosts.path(name, FOLDER).mkdir(exist_ok=True)
            hosts.path(name, HANG).touch()
        return ssh_sweep

    yield write
    mend(hosts)


def mend(hosts):
    for name in ("box1", "box2"):
        for file in (HOLD, HANG, f"{FOLDER}/booting"):
            hosts.path(name, file).unlink(missing_ok=True)


def jobs_of_points(sweep):
    records = (
        json.loads(path.read_text()) for path in sorted(sweep.results.glob("small/w/*/raw/*/capture.json"))
    )
    return [record["provenance"]["job"].rpartition("-")[2] for record in records if record["completed"]]


def start_until_c2(sweep):
    running = sweep.start(*UNTIL_SERVE)
    wait_for(
        lambda: running.poll() or (jobs_of_points(sweep) and "c2: measuring" in sweep.log.read_text()), 300
    )
    assert running.poll() is None, sweep.log.read_text()
    return running


def assert_resumes(sweep, hosts):
    mend(hosts)
    sweep.run(*UNTIL_SERVE)
    assert jobs_of_points(sweep) == ["1", "2"]
    hosts.assert_nothing_left()
    sweep.assert_no_strays()


def kill_at_once(processes):
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, number)


@pytest.mark.parametrize("later_name", ["box1", "renamed"])
def test_a_point_that_finishes_while_the_link_is_down_comes_home_later(hanging, hosts, later_name):
    sweep = hanging(timeout=12)
    hosts.path("box1", HOLD).touch()
    running = sweep.start(*UNTIL_SERVE)
    wait_for(lambda: running.poll() or hosts.path("box1", f"{FOLDER}/booting").exists(), 300)
    hosts.set_link("box1", up=False)
    try:
        hosts.path("box1", HOLD).unlink()
        assert running.wait(120) == 1
        assert "The connection to box1 was lost" in sweep.log.read_text()
        hosts.assert_nothing_left(but_folders=True)
    finally:
        hosts.set_link("box1", up=True)
    assert jobs_of_points(sweep) == []
    assert "was cut off" in sweep.command("status")
    (config := sweep.folder / "ssh-config").write_text(hosts.config.read_text().replace("box1", later_name))
    sweep.site("boxes", **hosts.site([later_name], config=str(config)))
    assert_resumes(sweep, hosts)


def test_kill_9_at_home_and_then_cancel(hanging, hosts):
    sweep = hanging()
    start_until_c2(sweep)
    status = sweep.command("status")
    assert "box1 is held by" in status
    assert "on box1: small/w/c2" in status
    kill_at_once(sweep.strays())
    hosts.assert_nothing_left(but_folders=True)
    assert "collecting its points" in sweep.command("cancel")
    hosts.assert_nothing_left()
    assert_resumes(sweep, hosts)


def test_kill_9_on_the_host(hanging, hosts):
    sweep = hanging()
    running = start_until_c2(sweep)
    kill_at_once([one for one in hosts.processes("box1") if _is_ours(one)])
    assert running.wait(120) == 1
    assert "on box1: tokensweep's process there was killed" in sweep.log.read_text()
    hosts.assert_nothing_left(but_folders=True)
    assert_resumes(sweep, hosts)


def _is_ours(process):
    """All of tokensweep and Podman's client, and not the container."""
    with contextlib.suppress(psutil.Error):
        return "conmon" not in [one.name() for one in (process, *process.parents())]
    return False


def test_the_servers_host_restarts_under_a_job_on_two(hanging, hosts):
    sweep = hanging(["box1", "box2"], timeout=12, gpus=1, placement={"client": "own"})
    running = start_until_c2(sweep)
    hosts.power_off("box2")
    hosts.boot("box2")
    assert running.wait(180) == 1
    assert "The connection to box2 was lost" in sweep.log.read_text()
    (record,) = sweep.results.glob("small/w/c2/raw/*/capture.json")
    assert json.loads(record.read_text())["reason"] == "interrupted"
    assert_resumes(sweep, hosts)


def test_a_second_sweep_waits_for_the_host_until_the_first_is_cancelled(hanging, hosts):
    sweep = hanging()
    first = start_until_c2(sweep)
    sweep.recipe(workloads={"w": fixed([1])})
    sweep.log = sweep.log.with_suffix(".second")
    second = sweep.start(*UNTIL_SERVE, run="second")
    wait_for(lambda: second.poll() is not None or ", run main" in sweep.log.read_text())
    assert "aiting for box1, held by" in sweep.log.read_text()
    sweep.command("cancel", "main")
    assert (first.wait(60) != 0, second.wait(120)) == (True, 0)
    (ours,), (theirs,) = (
        sweep.folder.glob(f"results/{run}/@jobs/*/journal.json") for run in ("main", "second")
    )
    assert json.loads(ours.read_text())["ended_s"] < json.loads(theirs.read_text())["spans"][0]["started_s"]
    hosts.assert_nothing_left()


def test_a_local_sweep_on_a_host_waits_for_the_ssh_sweep_that_has_it(hanging, hosts, tmp_path):
    remote = hanging()
    first = start_until_c2(remote)
    with Sweep(tmp_path / "there") as local:
        local.prefix = hosts.network_of("box1")
        local.recipe(workloads={"w": fixed([1])}, power="off")
        second = local.start(*UNTIL_SERVE)
        wait_for(lambda: second.poll() is not None or "Waiting for this machine" in local.log.read_text())
        assert (second.poll(), local.boots()) == (None, 0), local.log.read_text()
        remote.command("cancel")
        assert (first.wait(60) != 0, second.wait(120), local.boots()) == (True, 0, 1)
    hosts.assert_nothing_left()


def test_local_sweeps_share_a_host_and_keep_an_ssh_sweep_off_it(hosts):
    with hosts.agents(["box1"]) as (agent,):
        argv = [*hosts.network_of("box1"), sys.executable, "-c", SHARING]
        with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as sharing:
            assert sharing.stdout.readline() == "None None\n"
            assert agent.try_lock("a test") in ("one", "two")
            with Host("box1", agent.host.site) as again:
                assert again.facts.holder in ("one", "two")
        assert agent.try_lock("a test") is None
    hosts.assert_nothing_left()


def test_an_address_that_another_machine_answers_is_refused(hanging, hosts):
    sweep = hanging(["box1", "box2"], gpus=1, placement={"client": "own"})
    neighbour = ["10.2.0.2", "dev", "fabric"]
    hosts.run("box3", "ip", "address", "add", "10.2.0.2/24", "dev", "fabric")
    hosts.run("box1", "ip", "neighbour", "replace", *neighbour, "lladdr", "02:00:00:00:02:03")
    try:
        printed = sweep.run(*UNTIL_SERVE, expect=1)
    finally:
        hosts.run("box3", "ip", "address", "delete", "10.2.0.2/24", "dev", "fabric")
        hosts.run("box1", "ip", "neighbour", "delete", *neighbour)
    assert "From box1, 10.2.0.2 does not reach box2" in printed
    assert sweep.boots() == 0
    hosts.assert_nothing_left()


@pytest.fixture
def refusal(hanging, hosts):
    """The one message that a sweep gives for a site, and that `doctor` gives too."""

    def of(names=("box1",), lines="", site=None, **ssh):
        sweep = hanging()
        (file := sweep.folder / "ssh-config").write_text(lines + hosts.config.read_text())
        sweep.site("boxes", **hosts.site(names, config=str(file), **ssh) | (site or {}))
        printed = sweep.run(expect=1)
        (error,) = [line for line in printed.splitlines() if "error" in line.lower()]
        assert sweep.boots() == 0
        assert error.removeprefix("error: ") in sweep.command(
            "doctor", "--site=boxes", "--offline", "mine", expect=1
        )
        return error

    return of


def test_an_unreachable_host(refusal):
    error = refusal(["box1", "box4"], "Host box4\n  HostName 10.1.0.3\n  Port 23\n")
    assert "box4 cannot be reached" in error
    assert "Connection refused" in error
    assert "remove it from the site's `ssh.hosts`" in error


def test_a_wrong_host_key_even_for_a_user_who_checks_none(refusal):
    error = refusal(lines="Host box1\n  HostKeyAlias 10.1.0.2\n  StrictHostKeyChecking no\n")
    assert "box1 has another host key" in error
    assert "ssh-keygen -R" in error


def test_two_names_for_one_machine(refusal):
    assert "box1 and again reach the same machine" in refusal(
        ["box1", "again"], "Host again\n  HostName 10.1.0.1\n"
    )


def test_a_missing_runtime(refusal, hosts):
    assert "box1 has no apptainer on its PATH. Install it there" in refusal(site={"container": "apptainer"})


def test_a_full_disk(refusal, hosts):
    hosts.run("box1", "sh", "-c", "mkdir /run/small; mount -t tmpfs -o size=1m none /run/small")
    error = refusal(folder="/run/small/tokensweep")
    assert "more room than the disk of box1 has. Run `tokensweep cache prune" in error
