"""One job, without Snakemake around it."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from msgspec.structs import replace

from tests.conftest import need
from tests.sweeps import MODEL, ROOT, fixed, simulated, wait_for
from tokensweep.analysis.derive.status import StatusReader
from tokensweep.errors import Fault
from tokensweep.files import write_json
from tokensweep.launch import node
from tokensweep.launch.diagnosis import diagnose
from tokensweep.pipeline.plan.resolve import PendingWork, resolve
from tokensweep.pipeline.prepare.prepare import prepare
from tokensweep.process import Supervised
from tokensweep.servers.gpus import occupied
from tokensweep.servers.progress import Progress
from tokensweep.spec.settings import Settings
from tokensweep.store.cache.entries import Entries
from tokensweep.store.capture import Gpu, Node
from tokensweep.store.jobs import Job


@pytest.fixture
def job(sweep, monkeypatch):
    monkeypatch.chdir(sweep.folder)

    def prepared(**keys):
        sweep.recipe(**{"workloads": {"w": fixed([1])}} | keys)
        pending = PendingWork(settings := Settings(recipes="mine"))
        pending.run.state.mkdir(parents=True, exist_ok=True)
        resolve(settings, pending.outputs())
        prepare(made := Job(pending.run, pending.planned_jobs[0].name))
        return made

    return prepared


def start(sweep, job):
    return subprocess.Popen(
        [sys.executable, ROOT / "scripts/serve.py", job.spec_file, str(os.getpid())], env=sweep.env
    )


def served(sweep, job):
    assert start(sweep, job).wait(200) == 0
    assert not sweep.strays()
    return [StatusReader(job.run).status(point) for point in job.job_spec().points]


def script(text, **keys):
    return {"engine": "command", "command": ["{{ python }}", "-c", text, "{{ port }}"]} | keys


def test_a_failed_boot_gives_first_error_cause_and_log(sweep, job):
    server = script(
        "print('loading'); print('torch.OutOfMemoryError: CUDA out of memory'); raise RuntimeError('init "
        "failed')"
    )
    statuses = served(sweep, job(server=server, workloads={"w": fixed([1, 2])}))
    assert [status.reason for status in statuses] == ["out_of_memory"] * 2
    assert "First error: torch.OutOfMemoryError" in statuses[0].message
    assert "server.log" in statuses[0].message
    assert sweep.boots() == 1


def test_harmless_messages_are_no_progress(sweep, job):
    chatter = "import time\nwhile True: print('No available shared memory broadcast block'); time.sleep(0.1)"
    (status,) = served(sweep, job(server=script(chatter, stall_timeout=2)))
    assert status.reason == "boot_stalled"
    assert "waits in" in next(sweep.results.rglob("processes.txt")).read_text()


def test_a_silent_compile_is_progress_until_the_deadline(sweep, job):
    # They overlap, as a build's do, so that no look at the processes falls between two.
    compiling = "import subprocess, time\nwhile True: subprocess.Popen(['sleep', '2']); time.sleep(0.3)"
    (status,) = served(sweep, job(server=script(compiling, stall_timeout=2, boot_timeout=6)))
    assert status.reason == "boot_timeout"


def test_a_foreign_listener_is_neither_measured_nor_killed(sweep, job):
    announce = "import os, sys, time; os.symlink(sys.argv[1], 'port'); time.sleep(200)"
    made = job(server=script(announce))
    running = start(sweep, made)
    wait_for((sweep.folder / "port").is_symlink)
    with socket.create_server(("127.0.0.1", int((sweep.folder / "port").readlink().name))) as foreign:
        assert running.wait(100) == 0
        assert foreign.accept()[0].recv(100) == b""
    assert StatusReader(made.run).status(made.job_spec().points[0]).reason == "foreign_listener"


def test_a_server_that_fails_only_after_the_last_reply_costs_no_point(sweep, job):
    # One readiness probe, one warm-up request and the point's eight.
    (status,) = served(sweep, job(server=simulated("--fault", "error", "--fault-after", 10)))
    assert status.completed


def test_a_server_with_another_model_is_refused(sweep, job):
    (status,) = served(sweep, job(server=simulated("--model", "other")))
    assert status.reason == "wrong_model"


def test_a_job_refuses_another_method_version_and_a_point_past_its_deadline(sweep, job):
    made = job(workloads={"w": fixed([1, 2])}, server=simulated("--fault", "hang", "--fault-concurrency", 2))
    job_spec = made.job_spec()
    job_spec.points[0] = replace(job_spec.points[0], method=0)
    job_spec.points[1] = replace(job_spec.points[1], deadline_s=1)
    write_json(made.spec_file, job_spec)
    assert [status.reason for status in served(sweep, made)] == ["method_changed", "deadline"]


def test_the_files_that_a_model_links_to_are_mounted_too(job, sweep, tokenizer_folder):
    (snapshot := sweep.folder / "snapshot").mkdir()
    for file in tokenizer_folder.iterdir():
        (snapshot / file.name).symlink_to(file)
    job_spec = job(model={"id": str(snapshot)}, server={"engine": "vllm", "prefix": ["env"]}).job_spec()
    assert {str(snapshot), str(tokenizer_folder.resolve())} <= set(
        job_spec.assets[job_spec.points[0].server].values()
    )


def test_occupied_and_missing_gpus_are_found_before_the_boot(job):
    (server,) = job(server=simulated() | {"gpus": 2}).job_spec().servers.values()
    gpus = [Gpu(device=str(i), used_mib=used, total_mib=80000) for i, used in enumerate((500, 60000, 70000))]
    assert occupied(server, [Node(name="n", address="", gpus=gpus)]) == [
        "GPU 1 on n has 60000 of 80000 MiB in use"
    ]
    with pytest.raises(Fault, match="needs 2 GPUs"):
        occupied(server, [Node(name="n", address="", gpus=gpus[:1])])


STUBBORN = """
import os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if not os.fork():
    os.setsid()
    if os.fork():
        os._exit(0)
    print(os.getpid(), flush=True)
time.sleep(300)
"""


@pytest.mark.parametrize("end", ["stop", "signal"])
def test_the_guard_ends_a_daemonised_child_that_ignores_sigterm(tmp_path, end):
    with Supervised([sys.executable, "-c", STUBBORN], tmp_path / "log", grace_s=0.2) as tree:
        daemon = psutil.Process(int(wait_for(tree.log.read_text)))
        if end == "signal":
            os.kill(tree.pid, signal.SIGHUP)
            assert tree.wait(60) is not None
    wait_for(lambda: not daemon.is_running() or daemon.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.parametrize(
    ("name", "reason", "first_error"),
    [
        ("vllm_startup_failure", "gpus_occupied", "Free memory on device"),
        ("vllm_engine_died_midrun", "engine_died", "Error"),
    ],
)
def test_real_logs_are_classified(field_data, name, reason, first_error):
    found = diagnose(field_data / "logs" / f"{name}.log")
    assert found.reason == reason
    assert first_error in found.first_error
    assert "maximum context" not in found.first_error


def test_an_unknown_failure_gives_the_first_exception_not_a_warning(tmp_path):
    (log := tmp_path / "log").write_text(
        "WARNING ImportError: no x\n    raise KeyError(a)\nKeyError: 'a'\nOSError: later\n"
    )
    assert diagnose(log).reason is None
    assert diagnose(log).tell("It ended", log) == f"It ended. First error: KeyError: 'a'\nLog: {log}"
    log.write_text("Loading\nKilled\n")
    assert diagnose(log).tell("It ended", log) == f"It ended. Last line: Killed\nLog: {log}"


REFUSER = """
import http.server, sys
class Refuser(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        print("ERROR rejected request from", self.client_address[1])
        self.send_response(STATUS)
        self.end_headers()
        self.wfile.write(b"max_tokens must be at least 16")
http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Refuser).serve_forever()
"""


@pytest.mark.parametrize(("status", "reason"), [(400, "probe_refused"), (503, "boot_stalled")])
def test_the_log_lines_of_a_refused_probe_are_no_progress(sweep, job, status, reason):
    server = script(REFUSER.replace("STATUS", str(status)), stall_timeout=2, boot_timeout=100)
    (point,) = served(sweep, job(server=server))
    assert point.reason == reason
    assert f"HTTP {status} max_tokens must be at least 16" in point.message


def test_a_progress_bar_is_progress_while_probes_are_refused(tmp_path):
    progress, log = Progress(list), tmp_path / "log"

    def stalls_on(line):
        progress.stalled(-1)
        with log.open("a") as file:
            print(line, file=file)
        progress.read([log], repeats_count=False)
        return progress.stalled(-1)

    lines = ["12:01 cmpl-9f3a refused", "12:02 cmpl-77b0 refused", "shards 1/9", "shards 2/9"]
    assert list(map(stalls_on, lines)) == [False, True, False, False]


def test_a_listener_that_has_closed_is_not_foreign(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        assert node.port_holder("mark", port) == "foreign"
        monkeypatch.setattr(node, "_members", lambda _: listener.close() or [])
        assert node.port_holder("mark", port) is None


REUSED_ID = """
import subprocess, sys, time
from tokensweep.launch import node
with subprocess.Popen(["sleep", "100"]) as earlier:
    node.activity("earlier boot")
    earlier.kill()
# Processes are told apart by the clock tick at which they started.
time.sleep(0.02)
with open("/proc/sys/kernel/ns_last_pid", "w") as last:
    last.write(str(earlier.pid - 1))
listen = "import socket; s = socket.create_server(('127.0.0.1', 0)); print(s.getsockname()[1]); input()"
server = subprocess.Popen([sys.executable, "-uc", listen], env={node.MARK: "mark"}, stdin=-1, stdout=-1)
assert server.pid == earlier.pid
print(node.port_holder("mark", int(server.stdout.readline())))
"""


def test_a_server_with_the_id_of_an_ended_process_is_not_foreign():
    isolated = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
    need(subprocess.run([*isolated, "true"], check=False).returncode and "needs a PID namespace")
    assert subprocess.check_output([*isolated, sys.executable, "-c", REUSED_ID], text=True) == "ours\n"


def test_an_unwritable_folder_fails_its_point_alone(sweep, job):
    made = job(workloads={"w": fixed([1, 2])})
    first, second = made.job_spec().points
    (made.run.folder / first.folder).mkdir(parents=True)
    made.run.raw(first).touch()
    assert start(sweep, made).wait(200) == 0
    (failure,) = made.journal().failures
    assert (failure.reason, failure.points) == ("folder_not_writable", [first.key])
    assert f"{first.folder}/raw" in failure.message
    assert StatusReader(made.run).status(second).completed


def test_a_boot_compiles_on_the_node_and_the_next_finds_it(
    sweep, job, monkeypatch, tmp_path, tokenizer_folder
):
    monkeypatch.setenv("TOKENSWEEP_CACHE", str(cache := tmp_path / "cache"))
    compiling = (
        'mkdir -p $TRITON_CACHE_DIR; cd $TRITON_CACHE_DIR; echo "$PWD has [$(ls)]"; touch kernel; exec "$@"'
    )
    # Servers with the same inputs share a folder on the node, and other tests run beside this one.
    (own := tmp_path / "own.txt").touch()
    server = {
        "engine": "command",
        "gpus": 1,
        "command": ["sh", "-c", compiling, str(own), *simulated()["command"]],
    }
    model = {"id": MODEL, "tokenizer": str(tokenizer_folder)}
    made = job(server=server, model=model, power="off")
    assert served(sweep, made)[0].completed
    shutil.rmtree(made.run.raw(made.job_spec().points[0]))
    assert served(sweep, made)[0].completed
    logs = [
        log.read_text().splitlines()[0].split(" has ") for log in sorted(sweep.results.rglob("server.log"))
    ]
    assert [held for _, held in logs] == ["[]", "[kernel]"]
    assert not Path(logs[0][0]).is_relative_to(cache)
    assert not Path(logs[0][0]).exists()
    assert [item.runs for item in Entries(cache).listing() if item.folder.parent.name == "compiled"] == [
        [str(made.run.pins.absolute())]
    ]


def test_a_header_is_read_from_the_environment_and_never_stored(sweep, job, monkeypatch):
    monkeypatch.setenv("GATEWAY", secret := "n0t-to-be-stored")
    sweep.env |= {"GATEWAY": secret}
    server = simulated("--api-key-env", "GATEWAY") | {"headers": {"Authorization": "Bearer ${GATEWAY}"}}
    assert served(sweep, job(server=server))[0].completed
    assert not [
        path for path in sweep.results.rglob("*.*") if path.is_file() and secret.encode() in path.read_bytes()
    ]
