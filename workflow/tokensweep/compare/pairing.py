"""Which point of the baseline belongs to which point of the run, and whether the two may be compared."""

from collections.abc import Mapping
from typing import NamedTuple

from tokensweep.results.comparison import Difference
from tokensweep.summarize.row import Key, Row, by_point, grouped
from tokensweep.summarize.wording import some

IMPORTED = "imported"
# Between two clients, mean lengths may differ by this share and still be one workload. Ten lengths drawn from
# InferenceX's range have a standard error of 2%; its range against exact lengths is 10%.
_LENGTH_TOLERANCE = 0.07


class Match(NamedTuple):
    key: Key
    old: list[Row]
    new: list[Row]
    # The labels of the points that fit equally well.
    rivals: list[str] = []


def _same_identity(old: Row, new: Row) -> bool:
    shared = old.identity.keys() & new.identity.keys()
    return IMPORTED in (old.kind, new.kind) and all(old.identity[n] == new.identity[n] for n in shared)


def _shelf(row: Row) -> tuple[object, ...]:
    return row.key.load, *(row.identity.get(name) for name in ("model", "isl", "osl"))


def matches(baseline: list[Row], run: list[Row]) -> list[Match]:
    """By name. An imported result without a namesake pairs by all the row identity that both sides know."""
    old, new = by_point(baseline), by_point(run)
    spare = [rows[0] for key, rows in old.items() if key not in new and "isl" in rows[0].identity]
    shelves = grouped(spare, _shelf)
    fitting = {
        key: [row.key for row in shelves.get(_shelf(rows[0]), []) if _same_identity(row, rows[0])]
        for key, rows in new.items()
        if key not in old
    }
    claims = grouped(((found, key) for key, keys in fitting.items() for found in keys), lambda pair: pair[0])
    paired = []
    for key, rows in new.items():
        found = fitting.get(key, [key])
        rivals = found if len(found) != 1 else [claimant for _, claimant in claims.get(found[0], [])]
        if len(rivals) > 1:
            paired.append(Match(key, [], rows, [rival.label for rival in rivals]))
        else:
            paired.append(Match(key, old[found[0]] if found else [], rows))
    return paired + [
        Match(key, rows, []) for key, rows in old.items() if key not in new and key not in claims
    ]


def differences(old: Mapping[str, str], new: Mapping[str, str]) -> list[Difference]:
    names = sorted(old.keys() | new.keys())
    return [
        Difference(name, old.get(name), new.get(name)) for name in names if old.get(name) != new.get(name)
    ]


def _told(found: list[Difference]) -> str:
    return some([f"{d.name} was {d.baseline or 'unset'} and is {d.new or 'unset'}" for d in found], 5)


def obstacles(old: Row, new: Row) -> dict[str, str]:
    """Why two valid rows cannot be compared: a sentence for each reason code."""
    found = {}
    if old.simulated != new.simulated:
        found["simulated"] = "One side is simulated and the other is not."
    imported = IMPORTED in (old.kind, new.kind)
    for changed in differences(old.basis, new.basis):
        if changed.name == "workload" and not imported:
            told = _told(differences(old.settings, new.settings)) or "its data or tokenizer changed"
            found["workload_differs"] = f"The workload differs: {told}."
        elif changed.name == "forced_acceptance" or not imported:
            found[f"{changed.name}_differs"] = f"{_told([changed])}."
    if imported:
        for name in ("input_tokens", "output_tokens"):
            was, now = ((getattr(row, name) or 0) / (row.completed_requests or 1) for row in (old, new))
            if was and now and abs(now / was - 1) > _LENGTH_TOLERANCE:
                found["workload_differs"] = (
                    f"The workload differs: {name} a request were {was:.0f} and are {now:.0f}."
                )
    if old.scores.keys() != new.scores.keys():
        found["scores_differ"] = "The two sides were not scored by the same metrics and filters."
    return found
