"""Checks a run against its receipt. Nothing here writes."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from tokensweep.derive.standing import Ledger
from tokensweep.errors import InputError
from tokensweep.files import read_json, sha256
from tokensweep.report.contents import Contents
from tokensweep.report.publication import objections
from tokensweep.report.receipt import Receipt, evidence_files, receipt_of
from tokensweep.run.layout import Run
from tokensweep.source import code_digest
from tokensweep.summarize.results import result_of
from tokensweep.summarize.rows import rows_of
from tokensweep.summarize.table import read_rows

# These name the code or the folder that they were derived in.
_LOCAL = ("stamp", "message")
_TOLERANCE = 1e-9


class Audit(NamedTuple):
    problems: list[str]
    files: int = 0
    points: int = 0
    warning: str | None = None


def _changed(run: Run, receipt: Receipt) -> Iterator[str]:
    for name, digest in (receipt.evidence | receipt.derived).items():
        path = run.folder / name
        if name.startswith("/") or ".." in name.split("/"):
            yield f"{run.receipt}: lists {name}, which is outside the run"
        elif not path.is_file():
            yield f"{path}: is gone"
        elif sha256(path) != digest:
            yield f"{path}: has changed"
    yield from (
        f"{run.folder / name}: is not in the receipt"
        for name in evidence_files(run)
        if name not in receipt.evidence
    )


def changed_files(run: Run) -> list[str]:
    if not run.receipt.exists():
        return [f"{run.receipt}: does not exist. `tokensweep report` writes it"]
    try:
        return list(_changed(run, read_json(run.receipt, Receipt)))
    except InputError as error:
        return [str(error).rstrip(".")]


def _unlike(stored: Any, fresh: Any, at: str = "") -> Iterator[str]:
    if isinstance(stored, dict) and isinstance(fresh, dict):
        for key in (key for key in fresh if key not in _LOCAL):
            yield from _unlike(stored.get(key), fresh[key], f"{at}.{key}".lstrip("."))
    elif isinstance(stored, list | tuple) and isinstance(fresh, list | tuple) and len(stored) == len(fresh):
        for place, (was, now) in enumerate(zip(stored, fresh, strict=True)):
            yield from _unlike(was, now, f"{at}[{place}]")
    elif stored != fresh:
        numbers = isinstance(stored, int | float) and isinstance(fresh, int | float)
        if not (numbers and math.isclose(stored, fresh, rel_tol=_TOLERANCE)):
            yield f"{at} is {stored!r:.60}, and the evidence gives {fresh!r:.60}"


def _differs(name: object, stored: Any, fresh: Any) -> list[str]:
    # Through JSON, as the stored one went: NaN becomes null.
    first = next(_unlike(*(msgspec.json.decode(msgspec.json.encode(v)) for v in (stored, fresh))), None)
    return [f"{name}: {first}"] if first else []


def verify(run: Run) -> Audit:
    if problems := changed_files(run):
        return Audit(problems)
    receipt, plan, ledger = read_json(run.receipt, Receipt), run.plan(), Ledger(run)
    results = [result_of(run, plan, point, ledger, afresh=True) for point in plan.points]
    for point, outcome, power in results:
        for path, fresh in ((run.result_file(point), outcome), (run.power_file(point), power)):
            if fresh and not path.exists():
                problems.append(f"{path}: does not exist")
            elif fresh:
                problems += _differs(path, read_json(path, type(fresh)), fresh)
    rows = rows_of(plan, results)
    contents = Contents(run, plan, results, rows, objections(run, plan, results, rows))
    stored = read_rows(run.summary_csv)
    if len(stored) != len(rows):
        problems.append(f"{run.summary_csv}: has {len(stored)} rows, and the plan makes {len(rows)}")
    for was, now in zip(stored, rows, strict=False):
        problems += _differs(f"{run.summary_csv}: {now.label}", was, now)
    expected = receipt_of(contents, receipt.evidence, receipt.derived)
    expected.derived_with = receipt.derived_with
    problems += _differs(run.receipt, receipt, expected)
    if problems and receipt.derived_with != code_digest():
        problems.append("Another version of tokensweep derived these. `tokensweep report` derives them again")
    problems += [
        f"{run.folder / row.folder}: is planned, and {row.status} ({row.reason})"
        for row in rows
        if row.owed and not row.valid
    ]
    return Audit(problems, len(receipt.evidence), len(results), contents.warning)
