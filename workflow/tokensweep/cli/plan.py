"""`tokensweep plan`."""

import shlex
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from functools import cache
from typing import Any

from tokensweep.analysis.summarize.wording import one_line
from tokensweep.errors import InputError
from tokensweep.files import json_text
from tokensweep.garbage import collect_rarely
from tokensweep.launch.containers.tags import short_lived
from tokensweep.pipeline.plan.planner import make_plan
from tokensweep.pipeline.plan.schedule import PlannedJob, group, misfits
from tokensweep.pipeline.plan.sizing import Outlay, expectations, outlay, size_up
from tokensweep.servers.sizing.memory import Fit
from tokensweep.spec.collectives import Filters
from tokensweep.spec.validation import validate
from tokensweep.store.plan import Plan, Process
from tokensweep.store.timings import Expected

# A matrix repeats most of its words.
_quote, _one_line = cache(shlex.quote), cache(one_line)


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("recipes", nargs="+", metavar="RECIPE", help="a file, folder or glob")
    parser.add_argument(
        "--site",
        metavar="NAME",
        help="in config/sites/ (default: local, with a warning for what it cannot hold)",
    )
    parser.add_argument("--json", action="store_true")
    for name, field in Filters.model_fields.items():
        parser.add_argument(f"--{name.replace('_', '-')}", metavar="A,B", help=field.description)


def _boots(plan: Plan) -> list[PlannedJob]:
    """With the servers of recipes that have no workload yet."""
    used = {point.server for point in plan.points} | {
        name for search in plan.searches for name in search.servers
    }
    idle = [PlannedJob(name[:10], server, [], 0) for name, server in plan.servers.items() if name not in used]
    return group(plan, plan.points, searches=plan.searches) + idle


def _as_data(boot: PlannedJob, fit: Fit, expected: Outlay) -> dict[str, Any]:
    server, by_role = boot.server, {role: memory._asdict() for role, memory in fit.roles.items()}
    keys = ("recipe", "variant", "kind", "concurrency", "rate", "speed", "repeat", "folder", "fingerprint")
    return {
        "job": boot.name,
        "fingerprint": server.fingerprint,
        "engine": server.engine,
        "model": server.model,
        "pool": server.pool,
        "search": boot.search.folder if boot.search else None,
        "nodes": server.nodes,
        "gpus": server.total_gpus,
        "gpus_booked": boot.gpus,
        "gpus_by_role": server.gpus,
        "minutes": round(boot.seconds / 60, 1),
        "gpu_hours": round(boot.gpu_hours, 2),
        "expected": expected.as_data(),
        "memory": by_role.get("decode") or by_role.get("aggregated"),
        "memory_by_role": by_role,
        "memory_notes": fit.notes,
        "commands": [process.argv for process in server.processes],
        "processes": [
            {
                key: getattr(process, key)
                for key in ("name", "role", "node", "gpus", "image", "venv", "env", "files")
            }
            for process in server.processes
        ],
        "points": [
            {"workload": point.name} | {key: getattr(point, key) for key in keys} for point in boot.points
        ],
    }


def _process_lines(process: Process) -> Iterator[str]:
    venv = f", in {process.venv}" if process.venv else ""
    gpus = f", GPUs {','.join(map(str, process.gpus))}" if process.gpus else ""
    span = f" to {process.node + process.span - 1}" if process.span > 1 else ""
    image = f", in {process.image}" if process.image else ""
    yield f"  node {process.node}{span}: {process.name}{gpus}{image}{venv}"
    yield "    " + " ".join(
        [*(f"{k}={_quote(v)}" for k, v in process.env.items()), *map(_quote, process.argv)]
    )
    for name, text in process.files.items():
        yield f"    @files@/{name}:"
        yield from (f"      {line}" for line in text.splitlines())


def _memory_lines(fit: Fit) -> Iterator[str]:
    for role, memory in fit.roles.items():
        parts = [f"weights {memory.weights_gb:,.{1 + (memory.weights_gb < 1)}f} GB"]
        parts += [f"KV cache {memory.kv_tokens:,} tokens"] if memory.kv_tokens is not None else []
        parts += [f"{name} fills it at concurrency {count:,}" for name, count in memory.fills_at.items()]
        yield f"  estimated for each {f'{role} ' * (role != 'aggregated')}worker: {', '.join(parts)}"
    yield from (f"  {_one_line(note)}" for note in fit.notes)


def _lines(plan: Plan, boots: list[PlannedJob], fits: dict[str, Fit], times: list[Expected]) -> Iterator[str]:
    for boot, expected in zip(boots, times, strict=True):
        server = boot.server
        size = f"{server.nodes} node{'s' * (server.nodes > 1)}, {server.total_gpus} GPUs"
        size += f" ({boot.gpus} booked)" * (boot.gpus > server.total_gpus)
        where = (
            f" on {server.pool}"
            if server.pool
            else f" at {server.url}"
            if server.engine == "endpoint"
            else ""
        )
        yield f"{boot.name}: {server.engine}{where}, {size}, up to {boot.seconds / 60:.0f} min"
        yield from [f"  expected: {outlay(plan, [boot], [expected])}"] * bool(boot.points)
        yield from _memory_lines(fits[server.fingerprint])
        for process in sorted(server.processes, key=lambda process: process.node):
            yield from _process_lines(process)
        if boot.search:
            yield f"  - {boot.search.folder}: a search; distinct servers: {len(boot.servers)}"
            if not boot.search.budget_gpu_hours:
                yield "    It ends once it has decided. `budget_gpu_hours` books less than its worst case."
        else:
            yield from (f"  - {point.folder}" for point in boot.points)
        yield ""
    yield from (
        f"unsupported: {point.folder}: {point.unsupported}" for point in plan.points if point.unsupported
    )
    yield from plan.todo.values()
    yield from plan.notices
    yield f"Expected: {outlay(plan, boots, times)}."
    hours = sum(boot.gpu_hours for boot in boots)
    least = sum(boot.search.least_boots if boot.search else 1 for boot in boots)
    most = sum(boot.search.most_boots if boot.search else 1 for boot in boots)
    count = f"{least} to {most}" if least < most else least
    yield f"Site {plan.site_name}. Points: {len(plan.points)}. Boots: {count}. GPU-hours: {hours:.1f}."


def run(arguments: Namespace) -> int:
    collect_rarely()
    given = {name: value for name in Filters.model_fields if (value := getattr(arguments, name))}
    plan = make_plan(
        arguments.recipes, arguments.site or "local", filters=validate(Filters, given, "tokensweep plan")
    )
    boots = _boots(plan)
    # Without a site, the question is what a recipe would run, wherever that may be.
    if (problems := misfits(plan, boots)) and arguments.site:
        raise InputError("\n".join(problems))
    if (sizing := size_up(plan, boots)).refusals:
        raise InputError("\n".join(sizing.refusals))
    times = expectations(plan, boots)
    warnings = [*problems, *sizing.warnings, *short_lived(plan.servers.values())]
    if arguments.json:
        whole = {
            "schema_version": plan.schema_version,
            "site": plan.site_name,
            "gpu_hours": round(sum(boot.gpu_hours for boot in boots), 2),
            "expected": outlay(plan, boots, times).as_data(),
            "servers": [
                _as_data(boot, sizing.fits[boot.server.fingerprint], outlay(plan, [boot], [expected]))
                for boot, expected in zip(boots, times, strict=True)
            ],
            "unsupported": {point.folder: point.unsupported for point in plan.points if point.unsupported},
            "todo": plan.todo,
            "notices": plan.notices,
            "warnings": warnings,
        }
        print(json_text(whole))
    else:
        print("\n".join(_lines(plan, boots, sizing.fits, times)), flush=True)
        for warning in warnings:
            print(f"warning: {warning}", file=sys.stderr)
    return 0
