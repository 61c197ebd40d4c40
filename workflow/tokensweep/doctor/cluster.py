"""Checks a site's Slurm settings against the cluster."""

import contextlib
import json
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokensweep.cache.entries import cache_root
from tokensweep.cache.locks import try_lock
from tokensweep.cache.store import Store
from tokensweep.doctor import machine
from tokensweep.doctor.machine import Finding
from tokensweep.errors import Fault
from tokensweep.prepare.job_python import job_python
from tokensweep.process.supervised import Supervised
from tokensweep.slurm import queue

_JOB_PATIENCE_S = 900


def _booking(slurm: dict[str, Any], gpus: int) -> list[str]:
    named = [f"--{key}={slurm[key]}" for key in ("partition", "account", "qos", "constraint") if slurm[key]]
    excluded = [f"--exclude={','.join(slurm['exclude'])}"] * bool(slurm["exclude"])
    return [*named, *excluded, "--nodes=1", *[f"--gres={slurm['gres']}:{gpus}"] * bool(slurm["gres"])]


def _check_partition(site: dict[str, Any]) -> Iterator[Finding]:
    slurm = site["slurm"]
    lines = [
        line.split("|")
        for line in queue.ask("sinfo", "--all", "--noheader", "--format=%R|%a|%l|%G").splitlines()
    ]
    known = sorted({line[0] for line in lines})
    for key in ("partition", "prepare_partition"):
        if unknown := [name for name in (slurm[key] or "").split(",") if name and name not in known]:
            yield Finding("fail", key, f"there is no {unknown[0]}. The cluster has: {', '.join(known)}")
            return
    ours = [line for line in lines if line[0] in slurm["partition"].split(",")]
    yield Finding(
        "ok" if ours[0][1] == "up" else "fail", "partition", f"{slurm['partition']} is {ours[0][1]}"
    )
    limit_s = queue.seconds(ours[0][2])
    if limit_s and not 0 < 60 * (slurm["max_minutes"] or 0) <= limit_s:
        yield Finding(
            "fail",
            "time limit",
            f"the partition allows {ours[0][2]}. Set `slurm.max_minutes: {limit_s // 60:.0f}`",
        )
    if not slurm["gres"]:
        return
    offered = {gres for line in ours for gres in re.sub(r"\(.*?\)", "", line[3]).split(",") if gres}
    counts = [
        int(gres.rpartition(":")[2])
        for gres in offered
        if re.fullmatch(rf"{re.escape(slurm['gres'])}(:.+)?:\d+", gres)
    ]
    if max(counts, default=0) < site["gpus_per_node"]:
        found = ", ".join(sorted(offered)) or "none"
        yield Finding(
            "fail",
            "GRES",
            f"no node has {slurm['gres']}:{site['gpus_per_node']} (found: {found}). Correct `slurm.gres` or "
            f"`gpus_per_node`",
        )
    else:
        yield Finding("ok", "GRES", ", ".join(sorted(offered)))


def check_slurm(site: dict[str, Any]) -> Iterator[Finding]:
    slurm, gpus = site["slurm"], site["gpus_per_node"]
    try:
        yield from _check_partition(site)
    except Fault as fault:
        yield Finding("fail", "Slurm", fault.message)
        return
    try:
        cores = f"--cpus-per-task={gpus * slurm['cpus_per_gpu']}"
        queue.ask("sbatch", "--test-only", *_booking(slurm, gpus), cores, "--time=5", "--wrap=true")
        yield Finding(
            "ok",
            "account",
            f"Slurm would accept a whole node's job for {slurm['account'] or 'the default account'}",
        )
    except Fault as fault:
        yield Finding(
            "fail",
            "account",
            f"{fault.message}. Check `slurm.account`, `qos`, `constraint` and `cpus_per_gpu`",
        )
    if site["container"] == "pyxis" and "--container-image" not in queue.ask("srun", "--help"):
        yield Finding(
            "fail",
            "Pyxis",
            "`srun` has no --container-image. Set the site's `container` to what the cluster has",
        )


def check_from_node(site: dict[str, Any], needs_runtime: bool) -> list[Finding]:
    """Books one GPU for at most five minutes."""
    with contextlib.ExitStack() as stack:
        places = (Path.cwd(), cache_root(site["cache"]))
        trials = [
            Path(stack.enter_context(tempfile.TemporaryDirectory(dir=place, prefix=".doctor-")))
            for place in places
        ]
        locks = [trial / "lock" for trial in trials]
        for lock in locks:
            stack.enter_context(try_lock(lock))
        store = Store(trials[0] / "pins", site)
        python = str(job_python(store)) if site["python"] else sys.executable
        question = json.dumps([site, list(map(str, locks)), needs_runtime])
        argv = ["srun", *_booking(site["slurm"], 1), "--ntasks=1", "--time=5", "--job-name=tokensweep-doctor"]
        job = stack.enter_context(
            Supervised([*argv, python, "-m", machine.__name__, question], trials[0] / "log")
        )
        ended = job.wait(_JOB_PATIENCE_S) is not None
        before, marked, answer = job.log.read_text(errors="replace").partition(machine.ANSWER)
    if not marked:
        why = (
            before.strip()[-500:]
            if ended
            else f"it had not run after {_JOB_PATIENCE_S // 60} minutes, and was cancelled"
        )
        return [Finding("fail", "test job", why)]
    return [
        Finding(level, f"node: {subject}", text)
        for level, subject, text in json.loads(answer.splitlines()[0])
    ]
