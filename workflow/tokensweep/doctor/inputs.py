"""Checks that a plan's models, images and programs exist, without fetching any."""

import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from tokensweep.cache import hub
from tokensweep.cache.environments import interpreter_of
from tokensweep.containers.registry import Reference, resolve_digest
from tokensweep.doctor.machine import Finding
from tokensweep.errors import Fault
from tokensweep.run.plan import Plan, is_image_file


def _on_disk(path: str) -> str:
    if not Path(path).expanduser().exists():
        raise Fault("path_not_found", f"{path} does not exist")
    return "on disk"


def _on_path(program: str) -> str:
    if not (found := shutil.which(program)):
        raise Fault(
            "program_not_found", f"{program} is not on PATH. Install it, or give the recipe an `image`"
        )
    return found


def _digest(image: str, architecture: str) -> str:
    return resolve_digest(Reference.parse(image), architecture)


def check_inputs(plan: Plan) -> Iterator[Finding]:
    architecture = interpreter_of(plan.site).architecture
    questions: dict[tuple[str, str], Callable[[], str]] = {}
    for server in plan.servers.values():
        model = server.model
        sources = [(model.tokenizer, model.tokenizer_revision)] if server.url else []
        if any("@model_path@" in word for process in server.processes for word in process.argv):
            sources.append((model.id, model.revision))
        for source, revision in sources:
            local = source.startswith("/")
            questions["model", source] = (
                partial(_on_disk, source) if local else partial(hub.resolve_revision, source, revision)
            )
        for process in server.processes:
            if image := process.image:
                questions["image", image] = (
                    partial(_on_disk, image)
                    if is_image_file(image)
                    else partial(_digest, image, architecture)
                )
            elif "@" not in process.argv[0] and not plan.site["slurm"]:
                questions["program", process.argv[0]] = partial(_on_path, process.argv[0])
    for (subject, name), question in questions.items():
        try:
            yield Finding("ok", subject, f"{name}: {question()}")
        except Fault as fault:
            yield Finding("fail", subject, fault.message)
