"""An engine's settings, from a recipe's mapping to a command line."""

import json
from collections.abc import Mapping
from typing import Any

Flags = dict[str, Any]


def flag_name(key: str) -> str:
    return key.lstrip("-").replace("_", "-")


def _word(value: Any) -> str:
    if isinstance(value, dict | list | bool):
        return json.dumps(value, sort_keys=True, separators=(",", ":"))
    return str(value)


def command_line(flags: Mapping[str, Any]) -> list[str]:
    """Sorted, so that the order of keys never matters. True is a bare flag; false and null are left out."""
    words = []
    for name, value in sorted(flags.items()):
        if value is True:
            words.append(f"--{name}")
        elif value is not None and value is not False and value != []:
            words += [f"--{name}", *map(_word, value if isinstance(value, list) else [value])]
    return words
