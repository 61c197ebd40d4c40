"""A task's data: read once from the user's files or a pinned snapshot, and afterwards from the kept copy."""

import os
import random
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets  # type: ignore[import-not-found]

from .digests import digest

_FILE_FORMATS = ("json", "csv", "parquet", "arrow", "text")
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_load_dataset = datasets.load_dataset


class Needs(BaseException):
    """Something that `prepare` must fetch first. No task's `except Exception` may swallow it."""


def _local(*arguments: Any, **options: Any) -> Any:
    """A CSV cell stays as written. pandas would turn `4`, `007` and `NA` into 4.0, 7 and null."""
    loaded = _load_dataset(*arguments, **options)
    splits = list(loaded.values()) if isinstance(loaded, dict) else [loaded]
    if splits[0].info.builder_name != "csv" or "features" in options:
        return loaded
    # pandas makes an index of the cells that a row has beyond its header.
    names = [name for name in splits[0].column_names if not name.startswith("__index_level_")]
    if len(names) == 1 and "sep" not in options and (separator := re.search(r"[;\t]", names[0])):
        return _local(*arguments, **options, sep=separator[0])
    if names != splits[0].column_names:
        sys.exit("a CSV row has more cells than the header. Quote the cells that hold the separator.")
    text = datasets.Features({name.lstrip(): datasets.Value("string") for name in names})
    reading = {"keep_default_na": False, "skipinitialspace": True}
    loaded = _load_dataset(*arguments, **reading | options, features=text)
    loaded = loaded.filter(lambda row: any(row.values())).rename_columns({n: n.strip() for n in text})
    splits = list(loaded.values()) if isinstance(loaded, dict) else [loaded]
    for name in map(str.strip, names):
        if all(_INTEGER.fullmatch(cell or "") for split in splits for cell in split[name]):
            loaded = loaded.cast_column(name, datasets.Value("int64"))
    return loaded


def _fetch(job: dict[str, Any], names: set[str], path: str, name: str | None, options: dict[str, Any]) -> Any:
    if not path:
        sys.exit("the task has no `dataset_path`. Set it to a hub id, or to `json` with `data_files`.")
    revision = options.pop("revision", None)
    if path in _FILE_FORMATS or (Path(path).is_dir() and not job["data"]):
        return _local(path, name, **options)
    if not job["data"]:
        if path not in job["snapshots"]:
            raise Needs({"repo": path, "revision": revision})
        return _load_dataset(job["snapshots"][path], name, **options)
    if name and Path(job["data"], name).is_dir():
        return _local(str(Path(job["data"], name)), **options)
    if name in datasets.get_dataset_config_names(job["data"]):
        return _local(job["data"], name, **options)
    names.add(f"{path} {name}")
    if len(names) > 1:
        sys.exit(f"the tasks use several data sets. Give `data` a folder for each, such as `{name}`.")
    return _local(job["data"], **options)


def loader(job: dict[str, Any], kept: Path) -> Callable[..., Any]:
    names: set[str] = set()

    def load_dataset(path: str, name: str | None = None, **options: Any) -> Any:
        folder = kept / "data" / digest([path, name, options])
        if job["action"] == "rehearse" and not folder.exists():
            # Reading files draws random numbers, which would shuffle GPQA's choices otherwise than in `ask`.
            state = random.getstate()
            _fetch(job, names, path, name, options).save_to_disk(folder)
            random.setstate(state)
        # `datasets` caches each `map` beside its data, and tasks count on that: GPQA would otherwise shuffle
        # its choices again between asking and grading. Links keep that cache in the scratch folder.
        linked = Path.home() / folder.name
        if not linked.exists():
            shutil.copytree(folder, linked, copy_function=os.symlink)
        loaded = datasets.load_from_disk(linked, keep_in_memory=False)
        job["fields"] = loaded.column_names
        return loaded

    return load_dataset
