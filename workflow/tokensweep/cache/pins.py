"""What a run resolved each tag, revision, folder and engine version to. Each is written once."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from tokensweep.errors import Fault
from tokensweep.files import Stored, aside, fingerprint, read_json, write_json


class _Pin(Stored, kw_only=True):
    name: str
    value: str


class Pins:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.used: dict[str, str] = {}

    def _file(self, name: str) -> Path:
        return self.folder / f"{fingerprint(name)}.json"

    def peek(self, name: str) -> str | None:
        return read_json(self._file(name), _Pin).value if self._file(name).exists() else None

    def pin(self, name: str, resolve: Callable[[], str]) -> str:
        path = self._file(name)
        if not path.exists():
            draft = aside(path)
            write_json(draft, _Pin(name=name, value=resolve()))
            # Unlike a rename, a link fails if another job got there first.
            with contextlib.suppress(FileExistsError):
                os.link(draft, path)
            draft.unlink()
        self.used[name] = read_json(path, _Pin).value
        return self.used[name]

    def hold(self, name: str, value: str) -> None:
        """For what cannot be fetched as it was, such as a local folder: it must not change during a run."""
        if (pinned := self.pin(name, lambda: value)) != value:
            raise Fault(
                "pin_changed",
                f"{name} was {pinned} when this run began, and is now {value}. One curve never mixes two: "
                "put it back, or start a new run with `--config run=NAME`.",
            )
