"""A test for each row of docs/concepts.md's table on resuming, and for each way to cut a sweep short."""

import json
import os
import shutil
import signal

import pytest

from tests.sweeps import fixed, simulated, wait_for

# The second point takes long for as long as this file exists.
HELD = ("--fault", "hang", "--fault-concurrency", 2, "--fault-if", "hold")


def statuses(sweep):
    return [row["status"] for row in sweep.rows()]


def captures(sweep):
    return sorted(
        str(path.parents[2].relative_to(sweep.results)) for path in sweep.results.rglob("capture.json")
    )


@pytest.fixture
def finished(sweep):
    sweep.recipe(workloads={"w": fixed([1, 2])})
    sweep.run()
    return sweep


def test_a_finished_sweep_runs_nothing_and_says_when_it_was_measured(finished):
    before = {path: path.stat().st_mtime_ns for path in finished.results.rglob("*") if path.is_file()}
    output = finished.run()
    assert "Nothing to be done" in output
    assert "were measured" in output
    assert "run=NAME" in output
    assert before == {path: path.stat().st_mtime_ns for path in finished.results.rglob("*") if path.is_file()}
    assert "2 valid" in finished.command("status")


def test_adding_a_concurrency_measures_it_and_removing_one_drops_its_row(finished):
    kept, derived = finished.evidence(), (finished.results / "small/w/c1/point.json").stat().st_mtime_ns
    finished.recipe(workloads={"w": fixed([1, 3])})
    finished.run()
    assert captures(finished) == ["small/w/c1", "small/w/c2", "small/w/c3"]
    assert [row["concurrency"] for row in finished.rows()] == ["1", "3"]
    assert kept.items() <= finished.evidence().items()
    assert (finished.results / "small/w/c1/point.json").stat().st_mtime_ns == derived


def test_a_threshold_a_comment_a_baseline_and_forceall_only_derive(finished):
    shutil.copytree(finished.results, finished.folder / "earlier")
    path = finished.recipe(workloads={"w": fixed([1, 2], slo={"ttft_ms": 1e-6})})
    path.write_text(f"# A comment.\n{path.read_text()}")
    finished.run(baseline="earlier")
    assert finished.read("small/w/c1/point.json")["goodput_requests_per_s"] == 0
    assert finished.read("comparison.json")["verdict"] != "no-baseline"
    assert "rule serve" not in finished.run("--forceall")
    assert finished.read("comparison.json")["verdict"] == "no-baseline"
    assert finished.boots() == 1


def test_a_server_edit_measures_what_it_affects_and_never_reports_old_evidence(sweep):
    sweep.recipe(workloads={"w": fixed([1, 2])}, server=simulated("--seed", "{{ 1 }}"))
    sweep.run()
    kept = sweep.evidence()
    sweep.recipe(
        workloads={"w": fixed([1, 2])},
        server=simulated("--seed", "{{ 1 if concurrency == 1 else 'broken' }}"),
    )
    sweep.run(expect=1)
    assert statuses(sweep) == ["valid", "failed"]
    assert sweep.read("small/w/c2/point.json")["output_tokens_per_s"] is None
    assert sweep.evidence() == kept


def test_deleting_a_point_measures_it_alone(finished):
    shutil.rmtree(finished.results / "small/w/c2")
    kept = finished.evidence()
    finished.run()
    assert captures(finished) == ["small/w/c1", "small/w/c2"]
    assert kept.items() <= finished.evidence().items()
    assert statuses(finished) == ["valid", "valid"]


def test_a_deleted_result_is_derived_again_by_its_own_rule_without_a_boot(finished):
    (finished.results / "small/w/c2/point.json").unlink()
    (finished.results / "small/w/c1/power.json").unlink()
    finished.run("--until", "power")
    assert finished.read("small/w/c2/point.json")["valid"]
    assert finished.read("small/w/c1/power.json")["stamp"]
    finished.run()
    assert "Nothing to be done" in finished.run()
    assert finished.boots() == 1


def test_a_new_run_measures_everything_beside_the_old(finished):
    kept = finished.evidence()
    finished.run(run="1.10")
    assert [row["status"] for row in finished.rows("1.10")] == ["valid", "valid"]
    assert finished.evidence() == kept


def test_eight_points_cost_one_boot(sweep):
    sweep.recipe(workloads={"w": fixed(list(range(1, 9)), requests="{{ 2 * concurrency }}")})
    graph = sweep.run("--rulegraph")
    for stage in (
        "resolve",
        "prepare",
        "serve",
        "measure",
        "power",
        "summarize",
        "compare",
        "report",
        "gate",
    ):
        assert f'"{stage}"' in graph
    sweep.run()
    assert statuses(sweep) == ["valid"] * 8
    assert sweep.boots() == 1
    places = [sweep.read(f"small/w/c{c}/point.json")["provenance"]["place_in_boot"] for c in range(1, 9)]
    assert places == list(range(1, 9))


def start_held(sweep):
    sweep.recipe(workloads={"w": fixed([1, 2, 3])}, server=simulated(*HELD))
    (sweep.folder / "hold").touch()
    running = sweep.start()
    wait_for(lambda: list(sweep.results.glob("small/w/c2/raw/*.partial")) or running.poll() is not None)
    assert running.poll() is None, sweep.log.read_text()[-3000:]
    return running


@pytest.mark.parametrize(
    ("send", "number"),
    [
        (os.killpg, signal.SIGINT),
        (os.kill, signal.SIGTERM),
        (os.kill, signal.SIGKILL),
        (os.killpg, signal.SIGKILL),
    ],
    ids=["ctrl-c", "term", "kill-snakemake", "kill-group"],
)
def test_a_killed_sweep_keeps_its_points_and_resumes_with_one_more_boot(sweep, send, number):
    running = start_held(sweep)
    kept = sweep.evidence()
    send(running.pid, number)
    assert running.wait(120) != 0
    sweep.assert_no_strays()
    assert ("stopped by Ctrl-C" in sweep.log.read_text()) == (number == signal.SIGINT)
    if number != signal.SIGKILL:
        assert statuses(sweep) == ["valid", "missing", "missing"]
        assert sweep.read("small/w/c2/point.json")["reasons"] == ["interrupted"]
    (sweep.folder / "hold").unlink()
    sweep.run()
    assert statuses(sweep) == ["valid"] * 3
    assert kept and kept.items() <= sweep.evidence().items()
    assert sweep.boots() == 2
    assert sweep.read("small/w/c2/point.json")["attempts"] == 2


def test_a_second_live_sweep_is_refused_and_a_dead_server_costs_one_point(sweep):
    running = start_held(sweep)
    first_log, sweep.log = sweep.log, sweep.log.with_suffix(".second")
    refusal = sweep.run(expect=1)
    assert "already being run by" in refusal
    assert "Traceback" not in refusal
    assert "small/w/c2  running" in sweep.command("status")
    sweep.kill_simulated_server()
    (sweep.folder / "hold").unlink()
    assert running.wait(120) == 1
    assert not sweep.strays()
    assert statuses(sweep) == ["valid", "failed", "valid"]
    assert "killed by signal 9" in first_log.read_text()
    assert "server.log" in sweep.read("small/w/c2/point.json")["message"]
    assert "server_died" in (sweep.results / "summary.md").read_text()
    assert (sweep.results / "report.html").exists()
    kept = sweep.evidence()
    sweep.run()
    assert statuses(sweep) == ["valid"] * 3
    assert kept.items() <= sweep.evidence().items()
    assert sweep.boots() == 3


def test_a_point_that_keeps_failing_is_given_up(sweep):
    sweep.recipe(workloads={"w": fixed([1])}, server=simulated("--fault", "error", "--fault-max-tokens", 8))
    sweep.run(expect=1, max_attempts=1)
    assert "max_attempts=2" in sweep.run(expect=1, max_attempts=1)
    assert sweep.boots() == 1
    assert statuses(sweep) == ["failed"]


def test_bad_input_is_one_message_and_makes_nothing(sweep):
    sweep.recipe(workloads={"w": fixed([1], ils=3)})
    output = sweep.run(expect=2)
    assert "mine/small.yaml" in output
    assert "Traceback" not in output
    assert "Did you mean `recipes`" in sweep.run(expect=2, recipe="x")
    assert not (sweep.folder / "results").exists()


def test_secrets_reach_the_server_and_nothing_else(sweep):
    secret = "hf_s3cr3tvalue"
    sweep.env |= {"HF_TOKEN": secret, "OPENAI_API_KEY": secret + "2"}
    command = [
        "sh",
        "-c",
        'echo "token $HF_TOKEN, threads ${OMP_NUM_THREADS-unset}"; exec "$@"',
        "sh",
        *simulated()["command"],
    ]
    sweep.recipe(workloads={"w": fixed([1])}, server={"engine": "command", "command": command})
    assert secret not in sweep.run()
    assert "token [redacted], threads unset" in next(sweep.results.rglob("server.log")).read_text()
    assert not [
        path for path in sweep.folder.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()
    ]


def test_a_failed_prepare_books_nothing_and_still_leaves_a_summary(sweep):
    sweep.recipe(workloads={"w": fixed([1])})
    sweep.recipe("broken", model={"id": "/no/such/model"}, workloads={"w": fixed([1])})
    sweep.run(expect=1)
    assert statuses(sweep) == ["failed", "valid"]
    assert "/no/such/model" in json.dumps(sweep.rows())
    assert sweep.boots() == 1
