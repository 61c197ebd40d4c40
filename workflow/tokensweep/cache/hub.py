"""The Hugging Face hub. Its client reads HF_TOKEN from the environment."""

import contextlib
import errno
import shutil
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from tokensweep.errors import Fault
from tokensweep.redaction import redact

# Other frameworks' copies of the weights, and training leftovers.
_NEVER_SERVED = (
    "onnx/*",
    "original/*",
    "metal/*",
    "runs/*",
    "*.onnx",
    "*.h5",
    "*.msgpack",
    "*.ot",
    "*.tflite",
)
_PICKLED = ("*.bin", "*.pt", "*.pth")
_TIMEOUT_S = 30


@contextlib.contextmanager
def _explained(repo: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        remedy = f"Accept its terms at huggingface.co/{repo}, and export HF_TOKEN for that account"
        raise Fault("gated_repository", f"{repo} is gated. {remedy}.") from None
    except errors.RevisionNotFoundError:
        raise Fault("revision_not_found", f"{repo} has no revision {revision}. Correct `revision`.") from None
    except errors.RepositoryNotFoundError:
        remedy = "Check the id; if it is private, export HF_TOKEN"
        raise Fault("repository_not_found", f"The hub has no {repo}. {remedy}.") from None
    except Exception as error:  # The client raises its HTTP library's errors as well as its own.
        if isinstance(error, Fault) or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise
        detail = redact(" ".join(str(error).split()))[:300]
        remedy = "Check the id, the network and HF_TOKEN, or use a local folder"
        raise Fault("hub_unavailable", f"Cannot fetch {repo} from the hub ({detail}). {remedy}.") from None


def resolve_revision(repo: str, revision: str | None, repo_type: str = "model") -> str:
    from huggingface_hub import HfApi

    with _explained(repo, revision):
        return str(HfApi().repo_info(repo, revision=revision, repo_type=repo_type, timeout=_TIMEOUT_S).sha)


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def download(repo: str, commit: str, repo_type: str, patterns: Sequence[str], folder: Path) -> None:
    """Plain files, not links into a blob store, so that one mount shows them to a container."""
    from huggingface_hub import HfApi, snapshot_download

    with _explained(repo, commit):
        info: Any = HfApi().repo_info(
            repo, revision=commit, repo_type=repo_type, files_metadata=True, timeout=_TIMEOUT_S
        )
        sizes = {file.rfilename: file.size for file in info.siblings or []}
        unwanted = _NEVER_SERVED + (_PICKLED if any(name.endswith(".safetensors") for name in sizes) else ())
        wanted = [name for name in sizes if _matches(name, patterns) and not _matches(name, unwanted)]
        if not wanted:
            raise Fault("files_not_found", f"{repo} has no file that matches {', '.join(patterns)}.")
        if (
            sum(sizes[name] or 0 for name in wanted if not (folder / name).exists())
            > shutil.disk_usage(folder).free
        ):
            raise OSError(errno.ENOSPC, "No space left on device")
        snapshot_download(repo, revision=commit, repo_type=repo_type, allow_patterns=wanted, local_dir=folder)
    shutil.rmtree(folder / ".cache", ignore_errors=True)
    for name in wanted:
        if not (folder / name).is_file() or sizes[name] not in (None, (folder / name).stat().st_size):
            (folder / name).unlink(missing_ok=True)
            raise Fault("download_incomplete", f"{repo}: {name} did not arrive whole. Run again.")
