"""Sweeps on real hosts."""

import contextlib
import json
import os
import shutil
import subprocess

import pytest

from tests.benchmarks.client.servers import json_reply, scripted, whole_reply
from tests.launch.ssh.hosts import FOLDER, NAMES
from tests.launch.ssh.images import write_image
from tests.sweeps import MODEL, REVISION, ROOT, command_of, fixed, simulated
from tests.test_docs import commands, follow
from tokensweep.pipeline.plan.resolve import PendingWork
from tokensweep.pipeline.prepare.prepare import fill
from tokensweep.pipeline.snakemake.settings import load_settings
from tokensweep.store.cache.cache import Cache
from tokensweep.store.jobs import JobSpec
from tokensweep.store.typed import frozen

pytestmark = pytest.mark.slow

SECRET = "hf_s3cr3t'$value"
METER = ["sh", "-c", """while read -r _; do echo '{"0": 300, "1": 300}'; done"""]


def test_boots_spread_over_the_hosts_and_a_rerun_needs_none(ssh_sweep, hosts):
    sweep = ssh_sweep
    (sweep.folder / "note.txt").write_text("from home")
    report = [
        "sh",
        "-c",
        'echo "$(cat "$0") to $(hostname) $VLLM_X"; exec "$@"',
        str(sweep.folder / "note.txt"),
    ]
    server = {"engine": "command", "command": [*report, *simulated("--boot-s", 3)["command"]]}
    sweep.recipe(server=server, workloads={"w": fixed([1, 2])}, repeats=2)
    sweep.env["VLLM_X"] = "inherited"
    sweep.run()
    assert [row["status"] for row in sweep.rows()] == ["valid"] * 4
    logs = sorted(log.read_text().splitlines()[0] for log in sweep.results.rglob("server.log"))
    assert logs == ["from home to box1 inherited", "from home to box2 inherited"]
    assert str(sweep.folder / "note.txt") in sweep.read("small/w/c1/point.json")["provenance"]["pins"]
    assert FOLDER not in sweep.log.read_text()
    hosts.assert_nothing_left()
    assert "box2 is free" in sweep.command("status")
    sweep.command("verify", sweep.results)
    assert "Nothing to measure" in sweep.run()


def test_a_disaggregated_server_on_two_hosts_in_containers_with_power_and_a_secret(ssh_sweep, hosts, store):
    sweep = ssh_sweep
    (packages,) = (
        store.environment(ROOT / "tests/servers/frontends.txt").parents[1].glob("lib/*/site-packages")
    )
    shutil.copytree(packages, hosts.path("box1", f"{FOLDER}/router"), copy_function=os.link)
    power = {"source": "script", "command": METER, "interval": 0.1}
    sweep.site("boxes", **hosts.site(["box1", "box2"]), gpus_per_node=2, power=power)
    sweep.env["HF_TOKEN"] = SECRET
    report = 'echo "$(cat /only-in-the-image) on $(hostname) with ${#HF_TOKEN} $HF_TOKEN"; exec "$@"'
    router = {
        "PYTHONPATH": f"{FOLDER}/router",
        "PATH": f"{FOLDER}/files{hosts.environment.tools}/bin:/usr/bin",
    }
    server = simulated("--host", "{{ host }}", "--step-ms", 20) | {
        "image": str(write_image(sweep.folder / "engine.tar", [1], 2 << 20)),
        "secrets": ["HF_TOKEN"],
        "frontend": {"kind": "vllm-router", "env": router},
        "placement": {"workers": "by-role"},
        "roles": {"prefill": {"gpus": 2}, "decode": {"gpus": 1}},
    }
    server["command"] = ["sh", "-c", report, "sh", *server["command"]]
    sweep.recipe(server=server, workloads={"w": fixed([2])}, power="required")
    running, seen = sweep.start(), set()
    while running.poll() is None:
        seen |= {" ".join(command_of(one)) for name in NAMES for one in hosts.processes(name)}
        with contextlib.suppress(subprocess.TimeoutExpired):
            running.wait(0.3)
    assert running.returncode == 0, sweep.log.read_text()
    assert "joined over fabric (10.2.0.1), fabric (10.2.0.2)" in sweep.log.read_text()
    point, power = (sweep.read(f"small/w/c2/{name}.json") for name in ("point", "power"))
    assert (point["valid"], point["provenance"]["hosts"]) == (True, ["box1", "box2"])
    assert power["energy_j"] == pytest.approx(3 * 300 * point["duration_s"], rel=1e-4)
    logs = "".join(log.read_text() for log in sweep.results.glob("@jobs/*/boot-1/*.log"))
    assert f"inside on box2 with {len(SECRET)} [redacted]" in logs
    assert any(command.startswith("podman run") for command in seen)
    assert not any("s3cr3t" in command for command in seen)
    hosts.assert_nothing_left()
    for name in ("box1", "box2"):
        search = (
            "grep -rls --exclude-dir=environments --exclude-dir=router s3cr3t /root /tmp /var/tmp /run/store"
        )
        assert hosts.run(name, "sh", "-c", f"{search}; true") == ""


def prefetch(sweep, **config):
    """Fills the cache from the test itself, which has the network that home lacks."""
    pending = PendingWork(load_settings({"recipes": "mine", "site": "boxes"} | config))
    for planned in pending.planned_jobs:
        site = pending.plan.site
        job_spec = JobSpec(stored_site=frozen(site), source=pending.plan.source, servers={}, points=[])
        fill(job_spec, Cache(sweep.folder / "pins", site), planned.points, [planned.server])


def test_the_real_model_with_an_eval(ssh_sweep, hosts, monkeypatch):
    sweep = ssh_sweep
    sweep.site("boxes", **hosts.site(["box2"]))
    sweep.recipe(
        model={"id": MODEL, "revision": REVISION, "precision": "q8_0"},
        server={"engine": "llamacpp", "args": {"parallel": 2, "ctx-size": 2048}},
        workloads={"w": fixed([2], requests=4)},
        evals={"capitals": {"kind": "lm-eval", "task": "capitals", "concurrency": 2, "limit": 4}},
    )
    monkeypatch.chdir(sweep.folder)
    prefetch(sweep)
    sweep.run()
    assert [row["status"] for row in sweep.rows()] == ["valid"] * 2
    point = sweep.read("small/w/c2/point.json")
    assert (point["tokens"]["output"], point["provenance"]["hosts"]) == (32, ["box2"])
    assert point["provenance"]["versions"]["llamacpp"]
    hosts.assert_nothing_left()


def test_collectives_span_two_hosts(ssh_sweep, hosts, monkeypatch):
    config = {"recipes": "recipes/collectives/cpu.yaml", "ep_sizes": "4", "precisions": "bf16"}
    monkeypatch.chdir(ssh_sweep.folder)
    prefetch(ssh_sweep, **config)
    ssh_sweep.run(**config)
    result = ssh_sweep.read("cpu/torch-normal-decode-ep4-bf16/point.json")
    assert (result["valid"], result["provenance"]["hosts"]) == (True, ["box1", "box2"])
    hosts.assert_nothing_left()


def test_the_manuals_commands(ssh_sweep, hosts, tokenizer_folder):
    sweep = ssh_sweep
    server = simulated() | {"served_name": MODEL, "image": str(write_image(sweep.folder / "e.tar", [], 0))}
    recipe = sweep.recipe(model={"id": str(tokenizer_folder)}, server=server, workloads={"w": fixed([1])})
    recipe.rename(sweep.folder / "recipes/examples/vllm.yaml")
    doctor, _ = (follow(sweep, argv) for argv in commands("ssh"))
    assert f"ok    box2: container: {server['image']} starts" in doctor
    assert [row["status"] for row in sweep.rows()] == ["valid"]


def test_a_search_chooses_its_points_on_the_host(ssh_sweep, hosts):
    sweep = ssh_sweep
    (prompts := sweep.folder / "mine/prompts.jsonl").write_text(
        '{"prompt": "Hello", "output_tokens": 4}\n' * 40
    )
    workload = {
        "kind": "fixed",
        "prompts": prompts.name,
        "concurrency": {"start": 1, "end": 4},
        "requests": 8,
    }
    sweep.recipe(workloads={"w": workload}, search={"slo": {"ttft_p99_ms": 60000}})
    sweep.run()
    found = json.loads(next(sweep.results.rglob("search.json")).read_text())
    assert found["finished"]
    assert {row["status"] for row in sweep.rows()} == {"valid"}
    assert "4" in {row["concurrency"] for row in sweep.rows()}
    assert FOLDER not in next(sweep.results.rglob("@trails/*.json")).read_text()
    hosts.assert_nothing_left()


def test_a_host_trusts_the_certificates_that_home_does(ssh_sweep, hosts, certificate):
    def script(request):
        unstreamed = json_reply({"choices": [{"text": "a"}]})
        yield whole_reply(8) if request.body.get("stream") else unstreamed

    ssh_sweep.site("boxes", **hosts.site(["box1"]))
    ssh_sweep.env["SSL_CERT_FILE"] = str(certificate[0])
    with hosts.network("box1"), scripted(script, tls=certificate[1]) as url:
        ssh_sweep.recipe(server={"engine": "endpoint", "url": url}, workloads={"w": fixed([1])})
        ssh_sweep.run()
    assert [row["status"] for row in ssh_sweep.rows()] == ["valid"]
