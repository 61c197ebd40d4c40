"""The interface of a launcher, which gets a job its nodes. The defaults are those of a single machine."""

import contextlib
import math
import os
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tokensweep.store.cache.locks import held
from tokensweep.store.jobs import Job, JobSpec
from tokensweep.store.layout import Run
from tokensweep.store.plan import Build, Server

if TYPE_CHECKING:
    from tokensweep.launch.allocation import Allocation
    from tokensweep.launch.checks.machine import Finding, Needs
    from tokensweep.launch.stopping import Stopping
    from tokensweep.spec.site import Site
    from tokensweep.store.cache.cache import Cache


class Limits(NamedTuple):
    # Whether jobs run on other machines than this one, and whether Snakemake's executor takes them there.
    cluster: bool = False
    queued: bool = False
    # The most that a run uses at once, and the site's key that says so.
    nodes: int | None = 1
    nodes_key: str = ""
    # A longer job is split. A longer point is refused, with the keys that say so.
    job_s: float = math.inf
    point_s: float = math.inf
    time_keys: str = ""
    # Whether the nodes see this machine's files, and so its installed engines.
    shared_disk: bool = True


class Launcher(ABC):
    def __init__(self, site: "Site") -> None:
        self.site = site

    @property
    def limits(self) -> Limits:
        return Limits()

    @property
    def imports_in_job(self) -> bool:
        """Whether an image is unpacked on a node, and not on this machine."""
        return False

    def booked_gpus(self, server: Server) -> int:
        """The GPUs that its job keeps from everyone else, whether or not it uses them."""
        return server.total_gpus

    def resources(self, rule: str, server: Server, seconds: float, avoid: Sequence[str]) -> dict[str, Any]:
        """For Snakemake, of the job's `prepare` or `serve`. `avoid` names nodes."""
        return {}

    def refuse_unfit(self, servers: Iterable[Server]) -> None:  # noqa: B027
        """Once, as a sweep starts: raises what would fail every job."""

    def book(self, job: Job) -> None:  # noqa: B027
        """Notes what it takes to find the job again, before anything is started."""

    def build_image(self, build: Build, context: Path, archive: Path, log: Path, cache: "Cache") -> None:
        """`context` is a copy that holds only what counts."""
        from tokensweep.launch.containers.building import build_here

        build_here(build, context, archive, log, self.site)

    def distribute(self, image: Path, cache: "Cache") -> None:  # noqa: B027
        """Puts an image of the cache on nodes that do not see the cache, outside any job."""

    def supplying(
        self, job: Job, job_spec: JobSpec, cache: "Cache", paths: Iterable[str]
    ) -> contextlib.AbstractContextManager[None]:
        """Around `prepare`'s filling of the cache. Afterwards the nodes have its entries, and `paths`."""
        return contextlib.nullcontext()

    def dispatch(
        self, job: Job, stopping: "Stopping", say: Callable[[str], None], tell: Callable[[str], None]
    ) -> int | None:
        """Runs the job elsewhere, tells its lines and returns its exit code. None where it is to run here."""
        return None

    @contextlib.contextmanager
    def running(self, job: Job, script: list[str], log: Path) -> Iterator[Callable[[], bool]]:
        """Starts `serve` without Snakemake, and yields a test of whether it lives. `cancel` must follow."""
        argv = [sys.executable, *script, str(os.getpid())]
        with log.open("ab") as output:
            child = subprocess.Popen(
                argv, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )
        try:
            yield lambda: child.poll() is None
        finally:
            child.terminate()
            child.wait()

    def reach(self, node: str, url: str) -> contextlib.AbstractContextManager[str]:
        """The URL on this machine of what a job offers on that node."""
        return contextlib.nullcontext(url)

    def locked(self, job: Job) -> contextlib.AbstractContextManager[None]:
        """While the job runs. An earlier try may still be tearing down."""
        return held(job.folder / ".lock")

    @abstractmethod
    def allocate(self, job: Job) -> "Allocation":
        """Inside the job."""

    @staticmethod
    def live(run: Run) -> list[tuple[Job, str]]:
        """Jobs on other machines, each with a line for the user, whatever the run's site now is."""
        return []

    @staticmethod
    @abstractmethod
    def cancel(run: Run, patience_s: float, say: Callable[[str], None]) -> list[str]:
        """Returns what is left, or may be."""

    def describe(self, run: Run) -> list[str]:
        """Lines about the nodes, for `status`."""
        return []

    def copies(self, *, prune: bool, dry_run: bool) -> list[str]:
        """Lists or prunes what nodes keep outside the cache, and returns lines for the user."""
        return []

    @abstractmethod
    def check(self, needs: "Needs") -> Iterator["Finding"]:
        """For `doctor`."""
