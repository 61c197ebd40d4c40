"""`tokensweep doctor`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path

from tokensweep.cache.entries import cache_root
from tokensweep.doctor.cluster import check_from_node, check_slurm
from tokensweep.doctor.inputs import check_inputs
from tokensweep.doctor.machine import Finding, check_folder, check_limits, check_runtime
from tokensweep.errors import InputError
from tokensweep.resolve.planner import make_plan
from tokensweep.resolve.sites import check_runnable_from_here
from tokensweep.run.plan import Plan
from tokensweep.spec.document import read_yaml
from tokensweep.sweep.settings import load_settings


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "recipes",
        nargs="*",
        metavar="RECIPE",
        help="whose models and images to look for (default: the site's profile's)",
    )
    parser.add_argument(
        "--site", metavar="NAME", help="in config/sites/ (default: the one in config/config.yaml)"
    )
    parser.add_argument(
        "--job", action="store_true", help="also check from a compute node, with a short one-GPU job"
    )


def _findings(plan: Plan, with_job: bool) -> Iterator[Finding]:
    site = plan.site
    needs_runtime = any(process.image for server in plan.servers.values() for process in server.processes)
    yield check_folder("cache", cache_root(site["cache"]))
    yield check_folder("working folder", Path.cwd())
    yield from check_limits()
    yield check_runtime(site, needs_runtime)
    if site["slurm"]:
        yield from check_slurm(site)
    yield from check_inputs(plan)
    if with_job:
        yield from check_from_node(site, needs_runtime)


def run(arguments: Namespace) -> int:
    profile = Path("profiles", arguments.site or "", "settings.yaml")
    settings = load_settings(read_yaml(profile) if profile.is_file() else {})
    site = arguments.site or settings.site
    plan = make_plan(arguments.recipes or [settings.recipes], site)
    check_runnable_from_here(site, plan.site)
    if arguments.job and not plan.site["slurm"]:
        raise InputError(f"--job needs a Slurm site, and {site} is one machine. Add `--site NAME`.")
    failures = 0
    for level, subject, text in _findings(plan, arguments.job):
        print(f"{level:4}  {subject}: {text}", flush=True)
        failures += level == "fail"
    print(f"Site {plan.site_name}: {f'{failures} to mend' if failures else 'ready'}.")
    return int(failures > 0)
