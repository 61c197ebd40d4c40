"""Publishing by rename, versioned JSON and digests."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from tokensweep.errors import InputError

SCHEMA_VERSION = 1
_SAMPLE_BYTES = 256 << 10
_WHOLE_FILE_BYTES = 32 << 20

T = TypeVar("T")


class Stored(msgspec.Struct, kw_only=True):
    schema_version: int = SCHEMA_VERSION


def aside(path: Path) -> Path:
    """A hidden sibling name that no other process, on any host, will choose."""
    return path.with_name(f".{path.name}.{os.urandom(6).hex()}.tmp")


@contextmanager
def published(path: Path) -> Iterator[Path]:
    """Yields a file to write, which takes `path`'s place once it is whole and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = aside(path)
    try:
        yield draft
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def sync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def write_text(path: Path, text: str) -> None:
    with published(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    with published(path) as draft:
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(value), indent=1) + b"\n")


def read_json(path: Path, kind: type[T]) -> T:
    data = path.read_bytes()
    try:
        version = msgspec.json.decode(data, type=Stored).schema_version
        if version > SCHEMA_VERSION:
            raise InputError(f"{path}: format version {version} is newer than this tokensweep. Upgrade it.")
        return msgspec.json.decode(data, type=kind)
    except msgspec.DecodeError as error:
        raise InputError(f"{path}: the file is damaged ({error}). Restore it, or delete it.") from None


def fingerprint(value: Any) -> str:
    """Of plain data or structs, whatever the order of their keys."""
    text = json.dumps(msgspec.to_builtins(value), sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def visible_files(folder: Path) -> list[Path]:
    found = (path for path in folder.rglob("*") if path.is_file())
    return sorted(p for p in found if not any(part.startswith(".") for part in p.relative_to(folder).parts))


def content_id(path: Path) -> str:
    """Names a file's or folder's content wherever it lies.

    Weights run to a terabyte, so a file over 32 MiB is known by its size and three 256 KiB samples.
    """
    if path.is_dir():
        return fingerprint({str(file.relative_to(path)): content_id(file) for file in visible_files(path)})
    size = path.stat().st_size
    if size <= _WHOLE_FILE_BYTES:
        return sha256(path)[:16]
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for offset in (0, size // 2, size - _SAMPLE_BYTES):
            digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    return digest.hexdigest()[:16]
