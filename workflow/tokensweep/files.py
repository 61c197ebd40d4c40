"""Publishing by rename, versioned JSON and digests."""

import hashlib
import json
import os
import stat
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from tokensweep.errors import Fault, InputError

SCHEMA_VERSION = 1
# A smaller file is read again about as quickly as its digest would be looked up.
KEPT_FROM_BYTES = 1 << 20
_LONG_READ_BYTES = 1 << 30
_BLOCK_BYTES = 4 << 20
# A network file system gives one reader a fraction of its bandwidth, however few the cores are.
_READERS = 16

T = TypeVar("T")


class Stored(msgspec.Struct, kw_only=True):
    schema_version: int = SCHEMA_VERSION


def cache_root(configured: str | None = None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "tokensweep"
    return Path(os.environ.get("TOKENSWEEP_CACHE") or configured or default).expanduser().absolute()


def explained(error: OSError) -> str:
    place = f"{error.filename2 or error.filename}: " if error.filename else ""
    remedy = "Check the path, its permissions and the free space, and run the same command again."
    return f"{place}{error.strerror or error}. {remedy}"


def exit_code(error: BaseException, *, of_bad_path: int = 1) -> int:
    """Prints its one message. Any other error is a bug, and keeps its traceback."""
    if isinstance(error, KeyboardInterrupt):
        return 130
    if not isinstance(error, InputError | Fault | OSError):
        raise error
    print(f"error: {explained(error) if isinstance(error, OSError) else error}", file=sys.stderr, flush=True)
    return of_bad_path if isinstance(error, OSError) else 2 if isinstance(error, InputError) else 1


def why_unwritable(path: Path) -> str | None:
    """What would keep a file from being published at `path`, as far as can be told without trying."""
    # pathlib raises inside a folder that may not be searched.
    nearest = os.fspath(path)
    while not os.path.lexists(nearest := os.path.dirname(nearest) or ".") and nearest != ".":  # noqa: PTH120
        pass
    if not os.path.isdir(nearest):  # noqa: PTH112
        return f"{nearest}: is not a folder. Move it away, and run the same command again."
    if not os.access(nearest, os.W_OK | os.X_OK):
        return f"{nearest}: cannot be written to. Correct its permissions, and run the same command again."
    if path.is_dir():
        return f"{path}: is a folder, where a file belongs. Move it away, and run the same command again."
    return None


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
    except OSError as error:
        if error.errno and error.filename in (None, str(draft)):
            error.filename = str(path)
        raise
    finally:
        with suppress(OSError):
            draft.unlink()


def sync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def write_text(path: Path, text: str) -> None:
    with published(path) as draft:
        draft.write_text(text, encoding="utf-8")


def json_text(value: Any) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=1).decode()


def write_json(path: Path, value: Any) -> None:
    write_text(path, json_text(value) + "\n")


def read_json(path: Path, kind: type[T]) -> T:
    with path.open("rb", buffering=0) as file:
        data = file.read()
    with suppress(msgspec.DecodeError):  # One pass will do for a sound file.
        found = msgspec.json.decode(data, type=kind)
        if isinstance(found, Stored) and found.schema_version <= SCHEMA_VERSION:
            return found
    try:
        version = msgspec.json.decode(data, type=Stored).schema_version
        if version > SCHEMA_VERSION:
            raise InputError(f"{path}: format version {version} is newer than this tokensweep. Upgrade it.")
        return msgspec.json.decode(data, type=kind)
    except msgspec.DecodeError as error:
        raise InputError(f"{path}: the file is damaged ({error}). Restore it, or delete it.") from None


def fingerprint(value: Any) -> str:
    """Of plain data or structs, whatever the order of their keys."""
    plain = msgspec.to_builtins(value, enc_hook=msgspec.json.decode)  # The hook meets only `Raw` JSON.
    text = json.dumps(plain, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def sha256(path: Path) -> str:
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def visible_files(folder: Path) -> list[Path]:
    found = (path for path in folder.rglob("*") if path.is_file())
    return sorted(p for p in found if not any(part.startswith(".") for part in p.relative_to(folder).parts))


class Stamp(msgspec.Struct, frozen=True, array_like=True):
    """Every write moves the ctime, which no program can set back. The device differs from node to node."""

    size: int
    inode: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, found: os.stat_result) -> "Stamp":
        return cls(found.st_size, found.st_ino, found.st_mtime_ns, found.st_ctime_ns)


def stamps(path: Path) -> dict[str, Stamp]:
    """Of each file that makes up a folder's content, through links, by relative name. A file's own is ""."""
    files: dict[str, Stamp] = {}

    def walk(place: str, name: str, above: tuple[tuple[int, int], ...]) -> None:
        try:
            found = os.stat(place)  # noqa: PTH116 (called for the evidence of thousands of points)
        except FileNotFoundError:
            return
        if stat.S_ISREG(found.st_mode):
            files[name] = Stamp.of(found)
        elif stat.S_ISDIR(found.st_mode) and (folder := (found.st_dev, found.st_ino)) not in above:
            for inner in sorted(os.listdir(place)):  # noqa: PTH208
                if not inner.startswith(".") and inner != "__pycache__":
                    walk(f"{place}/{inner}", f"{name}/{inner}" if name else inner, (*above, folder))

    walk(os.fspath(path), "", ())
    return files


# SHA-256 of large files, by place and stamp. A job starts with those that `prepare` knew.
known_digests: dict[str, str] = {}


class _Digest(Stored, kw_only=True):
    sha256: str


def _kept(key: str) -> Path:
    """Never beside the data, which may be read-only, and never in another user's folder."""
    return cache_root() / f".digests-{os.getuid()}" / f"{key}.json"


def _recall(key: str) -> str | None:
    if key not in known_digests:
        with suppress(OSError, InputError):
            if _kept(key).stat().st_uid == os.getuid():
                known_digests[key] = read_json(_kept(key), _Digest).sha256
    return known_digests.get(key)


def vouch(path: Path, content: str) -> None:
    """Has `content_id` give `content` for this large file, until the file changes."""
    key = fingerprint([os.path.realpath(path), Stamp.of(path.stat())])
    if _recall(key) != content:
        _kept(key).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_json(_kept(key), _Digest(sha256=content))


def _read_large(subject: Path, files: dict[str, tuple[Path, Stamp]]) -> None:
    from concurrent.futures import ThreadPoolExecutor

    if (size := sum(stamp.size for _, stamp in files.values())) >= _LONG_READ_BYTES:
        later = "Later runs read only files that have changed."
        print(
            f"Reading {size / 1e9:,.1f} GB of {subject} to identify it. {later}", file=sys.stderr, flush=True
        )
    # Writes within one tick of the file system's clock share a stamp, so the tick that was seen has to pass
    # first. That needs no agreement between our clock and a file server's. Lustre ticks in seconds.
    time.sleep(2 if any(stamp.ctime_ns % 10_000_000 == 0 for _, stamp in files.values()) else 0.03)
    given_up = threading.Event()

    def read(key: str) -> OSError | None:
        (path, stamp), digest = files[key], hashlib.sha256()
        with path.open("rb") as file:
            while block := file.read(_BLOCK_BYTES):
                if given_up.is_set():
                    return None
                digest.update(block)
        if Stamp.of(path.stat()) != stamp:
            raise Fault("pin_changed", f"{path} changed while it was read. Run again once it is written.")
        known_digests[key] = digest.hexdigest()
        try:
            _kept(key).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_json(_kept(key), _Digest(sha256=known_digests[key]))
        except OSError as error:
            return error
        return None

    with ThreadPoolExecutor(_READERS) as readers:
        try:
            unkept = [error for error in readers.map(read, files) if error]
        finally:
            given_up.set()  # Or Ctrl-C would wait for the files that are being read.
    if unkept and size >= _LONG_READ_BYTES:
        remedy = "Set TOKENSWEEP_CACHE to a folder that you can write to."
        print(f"warning: {subject} will be read again each time ({unkept[0]}). {remedy}", file=sys.stderr)


def content_id(path: Path) -> str:
    """Names a file's or folder's content, exactly and wherever it lies. A large file is read only once."""
    is_folder, found = stat.S_ISDIR(path.stat().st_mode), stamps(path)
    keys = {
        name: fingerprint([os.path.realpath(path / name), stamp])
        for name, stamp in found.items()
        if stamp.size >= KEPT_FROM_BYTES
    }
    if unread := {key: (path / name, found[name]) for name, key in keys.items() if not _recall(key)}:
        _read_large(path, unread)
    ids = {name: (known_digests[keys[name]] if name in keys else sha256(path / name))[:16] for name in found}
    if not (is_folder or ids):
        raise InputError(
            f"{path}: is neither a file nor a folder. Save its content to a file, and name that."
        )
    return fingerprint(ids) if is_folder else ids[""]
