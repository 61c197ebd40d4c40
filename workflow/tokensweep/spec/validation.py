"""Turns pydantic's findings into one message with file, key and remedy."""

import difflib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from tokensweep.errors import InputError

M = TypeVar("M", bound=BaseModel)

_MOST_PROBLEMS = 8


def validate(
    model: type[M], document: Any, source: str, *, at: Sequence[str] = (), variables: Any = None
) -> M:
    """Validates the part of `document` under the keys `at`; `source` names the file."""
    part = document
    for key in at:
        part = part[key]
    try:
        return model.model_validate(part, context=variables)
    except ValidationError as error:
        problems: dict[str, str] = {}
        # A mistyped key is also a missing one; the typo is the cause.
        for found in sorted(error.errors(), key=lambda found: found["type"] != "extra_forbidden"):
            location = [*at, *found["loc"]]
            place = where(document, location, source, missing=found["type"] == "missing")
            problems.setdefault(place, _explain(found, model))
        lines = [f"{place}: {problem.rstrip('.')}." for place, problem in problems.items()]
        raise InputError("\n".join(lines[:_MOST_PROBLEMS])) from None


def where(document: Any, location: Sequence[str | int], source: str, *, missing: bool = False) -> str:
    """`file:line: dotted.key`, from the file that last set the key. Union labels are left out."""
    keys: list[str] = []
    for step in location:
        if isinstance(document, dict) and step in document:
            source = getattr(document, "origins", {}).get(step, source)
        elif not (isinstance(document, list) and isinstance(step, int) and step < len(document)):
            continue
        document = document[step]
        keys.append(str(step))
    if missing:
        keys.append(str(location[-1]))
    return f"{source}: {'.'.join(keys)}" if keys else source


def _explain(found: Mapping[str, Any], model: type[BaseModel]) -> str:
    kind, context = found["type"], found.get("ctx", {})
    if kind == "extra_forbidden":
        key = str(found["loc"][-1])
        known = set(_keys_beside(model.model_json_schema(), found["loc"][:-1]))
        if close := difflib.get_close_matches(key, known, n=1):
            return f"unknown key. Did you mean `{close[0]}`? The keys are in docs/reference.md"
        return f"unknown key. Remove it, or use one of: {', '.join(sorted(known))}"
    if kind == "missing":
        return "this key is required. Add it"
    if kind == "value_error":
        return str(context["error"])
    if kind == "union_tag_invalid":
        return f"unknown kind {context['tag']!r}. Use one of {context['expected_tags']}"
    if kind == "union_tag_not_found":
        return "`kind` is required. Add it, as in `kind: fixed` or `kind: lm-eval`"
    expected = found["msg"].replace("Input should be", "expected").split(" or instance of")[0]
    return f"{expected.split(', unable to')[0]}, found {repr(found['input'])[:60]}. Correct the value"


def _keys_beside(schema: dict[str, Any], location: Sequence[str | int]) -> Iterator[str]:
    def walk(node: Any, rest: Sequence[str | int]) -> Iterator[str]:
        if not isinstance(node, dict):
            return
        if "$ref" in node:
            yield from walk(schema["$defs"][node["$ref"].rpartition("/")[2]], rest)
        elif "discriminator" in node and rest:
            yield from walk({"$ref": node["discriminator"]["mapping"][rest[0]]}, rest[1:])
        elif "anyOf" in node:
            for choice in node["anyOf"]:
                yield from walk(choice, rest)
        elif not rest:
            yield from node.get("properties", ())
        else:
            inner = node.get("properties", {}).get(rest[0]) or node.get("items")
            yield from walk(inner or node.get("additionalProperties") or node, rest[1:])

    return walk(schema, location)
