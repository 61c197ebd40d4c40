"""A job is one allocation. `prepare` freezes its order; `serve` keeps its log of events."""

import contextlib
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from tokensweep.files import Stored, read_json, write_json
from tokensweep.run.layout import Run
from tokensweep.run.plan import Point, Server, Source

Activity = Literal["check", "boot", "capture", "teardown"]


class Order(Stored, kw_only=True):
    """All that a job reads."""

    site: dict[str, Any]
    source: Source
    servers: dict[str, Server]
    points: list[Point]
    # Snakemake's resources for the job.
    resources: dict[str, Any] = {}
    pins: dict[str, str] = {}
    # Paths in the snapshot cache: by server fingerprint, and by point folder.
    assets: dict[str, dict[str, str]] = {}


class Span(Struct, kw_only=True):
    activity: Activity
    point: str | None = None
    started_s: float
    ended_s: float | None = None


class Failure(Struct, kw_only=True):
    """Why `points`, given by their keys, were not captured at all."""

    reason: str
    message: str
    points: list[str]
    at_s: float


class Journal(Stored, kw_only=True):
    hosts: list[str] = []
    slurm_job: str | None = None
    gpus: int = 0
    limit_s: float | None = None
    spans: list[Span] = []
    failures: list[Failure] = []
    # Earlier allocations of this job that were preempted or lost their node.
    retries: list[str] = []
    ended_s: float | None = None


class Job:
    def __init__(self, run: Run, name: str) -> None:
        self.run = run
        self.name = name
        self.folder: Path = run.jobs / name
        self.order_file = self.folder / "order.json"
        self.journal_file = self.folder / "journal.json"
        # The only declared output of `serve`.
        self.marker = self.folder / "served"

    def order(self) -> Order:
        return read_json(self.order_file, Order)

    def journal(self) -> Journal:
        with contextlib.suppress(FileNotFoundError):
            return read_json(self.journal_file, Journal)
        return Journal()

    def save(self, journal: Journal) -> None:
        write_json(self.journal_file, journal)


def jobs_of(run: Run) -> list[Job]:
    return [Job(run, path.name) for path in sorted(run.jobs.glob("[!.]*"))]
