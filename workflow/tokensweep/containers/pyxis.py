"""Enroot images, run by Slurm's Pyxis plugin."""

from pathlib import Path

from tokensweep.containers.registry import Reference
from tokensweep.containers.runtime import NOT_INHERITED, Container, Launch, run_tool

PROGRAM = "enroot"
SUFFIX = ".sqsh"


def fetch(image: Reference, architecture: str, file: Path) -> None:
    # The digest stands where a tag would: Enroot's tags may hold a colon, and old versions know no `@`.
    uri = f"docker://{image.registry}#{image.repository}:{image.version}"
    run_tool([PROGRAM, "import", "--arch", architecture, "--output", str(file), uri])
    run_tool(["unsquashfs", "-s", str(file)])


def launch(container: Container) -> Launch:
    flags = [f"--container-image={container.image}", f"--container-mounts={','.join(container.binds())}"]
    flags += ["--no-container-entrypoint", "--no-container-mount-home", "--container-writable"]
    if secrets := container.present_secrets():
        flags.append(f"--container-env={','.join(secrets)}")
    return Launch(container.argv, dict.fromkeys(NOT_INHERITED), flags)
