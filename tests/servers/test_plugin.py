"""An engine from another package."""

from tests.sweeps import fixed

MODULE = """
from tokensweep.servers.engines.builder import Engine, Traits, WorkerCommand
from tokensweep.servers.engines.flags import command_line


def launch(builder, group, worker):
    port = builder.http_port(worker, 0, worker.nodes[0])
    argv = ["@python@", "-m", "tokensweep", "simulate", "--port", port, "--api-key-env", "TOY_KEY"]
    if type(group.flags.get("max-batch")) is int:
        argv.append("--prefix-cache")
    return [WorkerCommand(worker.nodes[0], worker.gpus, argv + command_line(group.flags), port=port)]


ENGINE = Engine(
    launch=launch,
    traits=lambda flags: Traits(context_tokens=flags.get("max-model-len")),
    package="toy-engine",
    python="@python@",
    owned=frozenset({"port"}),
    key_variable="TOY_KEY",
)
"""


def test_an_engine_from_another_package_is_swept(sweep, tmp_path):
    (record := tmp_path / "packages" / "toy_engine-1.2.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: toy-engine\nVersion: 1.2\n")
    (record / "entry_points.txt").write_text("[tokensweep.engines]\ntoy = toy_engine:ENGINE\n")
    (record.parent / "toy_engine.py").write_text(MODULE)
    sweep.env["PYTHONPATH"] = str(record.parent)
    for server, refusal in (
        ({"engine": "tyo"}, "command, endpoint, toy, found 'tyo'"),
        ({"engine": "toy", "args": {"max-model-len": 39}}, "take 40 tokens"),
    ):
        path = sweep.recipe(server=server, workloads={"w": fixed([2])})
        assert refusal in sweep.command("plan", path, expect=2)
    by_load = {"engine": "toy", "args": {"max-batch": "{{ concurrency }}"}}
    planned = sweep.command("plan", sweep.recipe(server=by_load, workloads={"w": fixed([2, 3, 4])}))
    assert planned.count("--prefix-cache") == 3, planned
    sweep.recipe(server={"engine": "toy", "args": {"max-model-len": 40}}, workloads={"w": fixed([2])})
    sweep.run()
    assert [(row["engine"], row["status"]) for row in sweep.rows()] == [("toy", "valid")]
    assert sweep.read("small/w/c2/point.json")["provenance"]["versions"] == {"toy": "1.2"}
