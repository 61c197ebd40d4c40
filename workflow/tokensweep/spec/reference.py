"""Generates the JSON schemas and the reference page from the models. `make reference` writes them."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from tokensweep.spec.collectives import CollectiveRecipe
from tokensweep.spec.recipe import Recipe
from tokensweep.spec.settings import Settings
from tokensweep.spec.site import Site

_FORMATS: dict[str, type[BaseModel]] = {
    "recipe": Recipe,
    "collectives": CollectiveRecipe,
    "site": Site,
    "config": Settings,
}
_WORDS = {
    "string": "text",
    "integer": "whole number",
    "boolean": "true or false",
    "object": "mapping",
    "array": "list",
}


def _type(node: dict[str, Any]) -> str:
    if "$ref" in node:
        name = node["$ref"].rpartition("/")[2]
        return f"[{name}](#{name.lower()})"
    if choices := node.get("enum") or ("const" in node and [node["const"]]):
        return ", ".join(f"`{choice}`" for choice in choices)
    if choices := node.get("anyOf") or node.get("oneOf"):
        words = ("expression" if "pattern" in c else _type(c) for c in choices if c.get("type") != "null")
        return " or ".join(dict.fromkeys(words))
    kind = node.get("type", "any")
    kind = kind[0] if isinstance(kind, list) else kind
    inner = node.get("items") or node.get("additionalProperties")
    return _WORDS.get(kind, str(kind)) + (f" of {_type(inner)}" if isinstance(inner, dict) else "")


def _table(heading: str, schema: dict[str, Any]) -> Iterator[str]:
    yield from (heading, "", "| Key | Type | Default | Meaning |", "|---|---|---|---|")
    for key, node in schema["properties"].items():
        default = node.get("default")
        shown = "" if default in (None, {}, []) else "`{}`".format(json.dumps(default).strip('"'))
        shown = "required" if key in schema.get("required", ()) else shown
        meaning = node.get("description", "").replace("|", r"\|")
        yield f"| `{key}` | {_type(node)} | {shown} | {meaning} |"
    yield ""


def generated() -> dict[Path, str]:
    files = {}
    page = ["# Reference", "", "Every key of every file. Generated from the models by `make reference`.", ""]
    for name, model in _FORMATS.items():
        schema = model.model_json_schema()
        page += _table(f"## {name.capitalize()} files", schema)
        for part, inner in schema.get("$defs", {}).items():
            page += _table(f"### {part}", inner) if "properties" in inner else ()
        if "extends" in schema["properties"]:
            # With `extends`, any key may come from the other file.
            schema |= {"if": {"required": ["extends"]}, "else": {"required": schema.pop("required")}}
        files[Path(f"config/schemas/{name}.schema.json")] = json.dumps(schema, indent=1) + "\n"
    return files | {Path("docs/reference.md"): "\n".join(page)}


if __name__ == "__main__":
    for path, text in generated().items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")
