"""The interface of a container runtime."""

import os
import subprocess
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import NamedTuple, Protocol, cast

from tokensweep.containers.registry import Reference
from tokensweep.errors import Fault
from tokensweep.redaction import redact
from tokensweep.run.capture import Gpu

_IMPORT_TIMEOUT_S = 4 * 3600


class Container(NamedTuple):
    # The file that `fetch` made, or the user's own.
    image: str
    argv: list[str]
    env: dict[str, str]
    # Variables to pass by name alone, so that their values reach no command line.
    secrets: list[str]
    # `/path`, or `/host:/inside` with an optional `:ro`.
    mounts: list[str]
    gpus: list[Gpu]
    vendor: str

    def binds(self) -> list[str]:
        return [mount if ":" in mount else f"{mount}:{mount}" for mount in self.mounts]

    def present_secrets(self) -> list[str]:
        return [name for name in self.secrets if name in os.environ]


class Launch(NamedTuple):
    argv: list[str]
    # For the launching command.
    env: dict[str, str | None]
    # Not empty where `srun` itself starts the container.
    srun_flags: list[str] = []
    # Removes what killing the launching command would leave behind.
    cleanup: list[str] = []


class Runtime(Protocol):
    PROGRAM: str
    # Of the image files that it runs.
    SUFFIX: str

    def fetch(self, image: Reference, architecture: str, file: Path) -> None: ...

    def launch(self, container: Container) -> Launch: ...


def runtime_named(name: str) -> Runtime:
    if name in ("docker", "podman"):
        return cast(Runtime, import_module("tokensweep.containers.docker").Docker(name))
    return cast(Runtime, import_module(f"tokensweep.containers.{name}"))


def run_tool(argv: Sequence[str]) -> str:
    try:
        done = subprocess.run(argv, capture_output=True, text=True, timeout=_IMPORT_TIMEOUT_S, check=False)
    except FileNotFoundError:
        raise Fault(
            "no_container_runtime", f"{argv[0]} is not installed here. Correct the site's `container`."
        ) from None
    if done.returncode:
        reason = "disk_full" if "No space left" in done.stderr else "image_import_failed"
        raise Fault(reason, f"{' '.join(argv[:2])} failed:\n{redact(done.stderr.strip()[-1000:])}")
    return done.stdout
