"""Keeps the environment's secrets out of results and logs."""

import os
import re
from collections.abc import Iterable

# TOKEN and KEY only as the last word: engines have settings such as MAX_TOKEN_LEN and ..._PER_TOKEN.
_SECRET_NAME = re.compile(
    r"(^|[_-])((?<!PER[_-])TOKEN|(API|ACCESS|SECRET|PRIVATE)[_-]?KEY|SECRET|PASSWORD|AUTHORIZATION)$", re.I
)
_SHORTEST_SECRET = 6


def is_secret(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None


def secret_values(also: Iterable[str] = ()) -> list[str]:
    """Longest first. `also` names variables that are secret whatever they are called."""
    named = set(also)
    values = {value for name, value in os.environ.items() if is_secret(name) or name in named}
    return sorted((value for value in values if len(value) >= _SHORTEST_SECRET), key=len, reverse=True)


def redact(text: str, secrets: Iterable[str] | None = None) -> str:
    for value in secret_values() if secrets is None else secrets:
        text = text.replace(value, "[redacted]")
    return text
