"""What a recipe's flags mean to the engine, without the engine. tests/servers/real has the engines."""

import os
import subprocess
import sys

import pytest

from tests.servers.servers import flags_of, rendered
from tests.sweeps import fixed
from tokensweep.errors import Fault, InputError, KeyProblem
from tokensweep.files import read_json
from tokensweep.launch.diagnosis import diagnose
from tokensweep.pipeline.plan.planner import make_plan
from tokensweep.pipeline.plan.resolve import PendingWork, resolve
from tokensweep.pipeline.prepare.engine_checks import check_flags, host_environment
from tokensweep.servers.engines import installation
from tokensweep.servers.engines.llamacpp_server import OPTIONS, parameters
from tokensweep.spec.settings import Settings
from tokensweep.spec.site import Site
from tokensweep.store.jobs import Job, JobSpec

# SGLang's entry point, with a switch that a later release might add.
SERVER_ARGS = """
import argparse
def prepare_server_args(argv):
    parser = argparse.ArgumentParser()
    for name in ("model-path", "host", "port", "served-model-name"):
        parser.add_argument(f"--{name}")
    parser.add_argument("--newer", action=argparse.BooleanOptionalAction, default=True)
    parser.parse_args(argv)
"""


def flags(engine, **args):
    return flags_of(rendered(engine, args=args).processes[0].argv)


@pytest.mark.parametrize(
    ("engine", "name"),
    [("vllm", "swa-bounded-replay"), ("vllm", "numa-bind"), ("sglang", "enable-fused-qk-norm-rope")],
)
def test_false_is_passed_on_where_the_default_is_not_off(engine, name):
    assert f"no-{name}" in flags(engine, **{name: False})


def test_a_key_inside_a_json_flag_keeps_its_booleans_and_lists():
    found = flags("vllm", **{"cc-config.a": False, "cc-config.b": True, "cc-config.c": [1, 2]})
    assert [found[f"cc-config.{key}"] for key in "abc"] == ["false", "true", "[1,2]"]


def test_llamacpps_switches_are_off_when_left_out():
    given = parameters(["--model", "m", "--alias", "a", "--host", "h", "--port", "1"])
    switches = {name: option.field for name, option in OPTIONS.items() if option.kind is bool}
    assert {name: getattr(given, field) for name, field in switches.items()} == {
        name: name.startswith("no-") for name in switches
    }


@pytest.mark.parametrize(
    ("engine", "args", "gpus"),
    [
        ("vllm", {"tensor-parallel": 2, "pipeline": 2}, 4),
        ("sglang", {"tensor-parallel": 2, "pp": 2}, 4),
        ("sglang", {"tp-s": 8, "attn-dp": 8}, 8),
    ],
)
def test_abbreviations_count_for_gpus(engine, args, gpus):
    assert rendered(engine, args=args).total_gpus == gpus


def test_an_abbreviation_beside_its_flag_is_refused():
    with pytest.raises(KeyProblem, match="given twice"):
        rendered("vllm", args={"tensor-parallel": 2, "tensor-parallel-size": 4})


def test_both_spellings_of_dp_attention_describe_one_layout():
    old, new = (
        rendered("sglang", args={"tp-size": 8} | args)
        for args in ({"dp-size": 4, "enable-dp-attention": True}, {"attn-dp-size": 4})
    )
    for server in (old, new):
        sizes = [server.description[f"aggregated.{key}"] for key in ("gpus", "tp", "dp", "dp_attention")]
        assert sizes == [8, 8, 4, True]
    assert old.port_spans == new.port_spans
    with pytest.raises(KeyProblem, match="Keep one"):
        rendered("sglang", args={"tp-size": 8, "dp-size": 2, "attn-dp-size": 4})


def test_no_gpus_holds_for_every_worker():
    server = rendered("vllm", gpus=0, roles={"aggregated": {"workers": 2}})
    assert (server.total_gpus, len(server.processes)) == (0, 3)


def test_a_config_file_counts_for_gpus_and_identity(sweep):
    server = {"engine": "vllm", "args": {"config": "engine.yml", "max-num-seqs": 4}}
    recipe = sweep.recipe(server=server, workloads={"w": fixed([1])})
    with pytest.raises(InputError, match=r"server\.args\.config: cannot use"):
        make_plan([str(recipe)], "local")
    planned = []
    for size in (2, 4):
        recipe.with_name("engine.yml").write_text(f"port: 1\nmax_num_seqs: 9\ntensor-parallel-size: {size}\n")
        planned += make_plan([str(recipe)], "local").servers.values()
    assert [server.total_gpus for server in planned] == [2, 4]
    assert planned[0].fingerprint != planned[1].fingerprint
    assert flags_of(planned[0].processes[0].argv)["max-num-seqs"] == "4"
    own = rendered("sglang", args={"config": "{{ files }}/a.yaml"}, files={"a.yaml": {"tp-size": 2}})
    assert own.total_gpus == 2


def test_variants_that_come_out_the_same_are_named(sweep):
    variants = {
        "lazy": {"server": {"args": {"enforce-eager": False}}},
        "eager": {"server": {"args": {"enforce-eager": True}}},
        "again": {"server": {"args": {"enforce_eager": True}}},
        "longer": {"workloads": {"w": {"osl": 16}}},
    }
    recipe = sweep.recipe(server={"engine": "vllm"}, workloads={"w": fixed([1])}, variants=variants)
    plan = make_plan([str(recipe)], "local")
    assert {p.variant: p.same_as for p in plan.points if p.same_as} == {"lazy": "base", "again": "eager"}
    assert "small@lazy: comes out as the same server as `base`" in sweep.command("plan", recipe)


@pytest.fixture
def venv(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder := tmp_path / "venv"], check=True)
    (package := next(folder.glob("lib/*/site-packages")) / "sglang" / "srt").mkdir(parents=True)
    (package.parent / "__init__.py").write_text("__version__ = '7.7'")
    (package.parent / "launch_server.py").write_text("print('booted')")
    (package / "server_args.py").write_text(SERVER_ARGS)
    return folder


def start(server, assets):
    (process,) = server.processes
    env = os.environ | installation.environment(process, assets)
    argv = installation.command(server, process, assets)
    return subprocess.run(argv, env=env, capture_output=True, text=True, check=False).stdout


def test_an_engine_behind_our_own_python_is_found_and_gives_its_version(venv, monkeypatch):
    server, ours = rendered("sglang"), os.path.dirname(sys.executable)  # noqa: PTH120
    monkeypatch.setenv("PATH", f"{ours}:/usr/bin:/bin")
    with pytest.raises(Fault, match=r"No Python on PATH has sglang.*server\.venv"):
        host_environment(server, Site())
    assert installation.version_in(start(rendered("sglang", venv=str(venv)), {})) == "7.7"
    assert installation.version_in(start(rendered("sglang", setup=f". {venv}/bin/activate"), {})) == "7.7"
    monkeypatch.setenv("PATH", f"{ours}:{venv}/bin:/usr/bin:/bin")
    log = start(server, host_environment(server, Site()))
    assert (installation.version_in(log), log.split()[-1]) == ("7.7", "booted")


def test_two_environments_are_two_servers_and_no_image_takes_one():
    one, other = rendered("vllm", venv="/a"), rendered("vllm", venv="/b")
    assert one.processes != other.processes
    assert installation.host_pin(one) != installation.host_pin(other)
    with pytest.raises(KeyProblem, match="Keep one"):
        rendered("vllm", venv="/a", image="a/b")


def test_one_start_of_the_parser_answers_for_all_jobs_of_a_sweep(sweep, venv, monkeypatch, capsys):
    server = {"engine": "sglang", "venv": str(venv), "gpus": 0}
    variants = {name: {"server": {"args": {name: True}}} for name in ("newer", "newest")}
    sweep.recipe(server=server, workloads={"w": fixed([1])}, variants=variants)
    monkeypatch.chdir(sweep.folder)
    for _ in range(2):  # The engine may have been upgraded between two sweeps.
        pending, refused = PendingWork(settings := Settings(recipes="mine")), []
        pending.run.state.mkdir(parents=True, exist_ok=True)
        resolve(settings, pending.outputs())
        for planned in pending.planned_jobs:
            job_spec = read_json(Job(pending.run, planned.name).frozen_file, JobSpec)
            job_spec.assets[planned.server.fingerprint] = {}
            check_flags(pending.run, job_spec, lambda _, fault: refused.append(fault.message))  # noqa: B023
        assert (len(pending.planned_jobs), len(refused)) == (3, 1)
        assert "there is no --newest" in refused[0]
        assert capsys.readouterr().err.count("Checking the flags") == 1


def test_a_false_that_prepare_could_not_check_stops_the_boot(venv):
    log = start(rendered("sglang", venv=str(venv), args={"newer": False}), {})
    assert "write `no-newer: true`" in log
    assert "booted" not in log
    assert "booted" in start(rendered("sglang", venv=str(venv), args={"no-newer": True}), {})


@pytest.mark.parametrize(
    ("log", "reason", "cause"),
    [
        (
            "(APIServer pid=1) pydantic_core.ValidationError: 1 validation error for ModelConfig\n"
            "(APIServer pid=1)   Value error, max_model_len (9) is greater than the derived max_model_len (8)"
            " [type=value_error, input_value=1]\n",
            "context_too_long",
            "for ModelConfig: Value error, max_model_len (9)",
        ),
        (
            "ValidationError: 1 validation error for CacheConfig\nblock_size\n  Too odd [type=odd]\nbye\n",
            None,
            "for CacheConfig: block_size: Too odd",
        ),
        ("ValueError: Warning: cannot import this INFO\n", None, "ValueError: Warning: cannot import"),
        (
            "ValueError: Not enough memory. Try to increase --mem-fraction-static.\n",
            "kv_cache_too_small",
            "Not",
        ),
        (
            "/bin/python3: Error while finding module specification for 'sglang.x'\n",
            "program_not_found",
            "sgl",
        ),
    ],
)
def test_a_failed_boot_keeps_its_cause(tmp_path, log, reason, cause):
    (path := tmp_path / "log").write_text(log)
    found = diagnose(path)
    assert found.reason == reason
    assert cause in found.first_error
