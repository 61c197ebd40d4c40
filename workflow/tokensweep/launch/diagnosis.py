"""Reads a failed server's log: its first error, and the cause and remedy where they are known."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

HARMLESS = re.compile(r"No available shared memory broadcast block|\"GET /|Waiting for \d+ local")
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_EXCEPTION = re.compile(r"\b[A-Z]\w*(Error|Exception)\b:? +\S")
_ERROR = re.compile(
    r"\b(error|fatal|panic(ked)?|critical|segmentation fault|no module named)\b|(?-i:^([\d.]+ )?E )", re.I
)
_WARNING = re.compile(r"\bWARN(ING)?\b|\bINFO\b|\bDEBUG\b|Warning:")
_SOURCE_LINE = re.compile(r"\b(raise|except|return|class|def|import) |File \"")
# pydantic names the model on one line, and the field and the cause on the next.
_CONTINUED = re.compile(r"\d+ validation errors? for ")
_PROCESS_PREFIX = re.compile(r"^(\(\w+ pid=\d+\) )?([A-Z]+ [\d-]+ [\d:]+ \[\S+\] )?")
_PYDANTIC_DETAIL = " [type="
_LONGEST_MESSAGE = 500


class Signature(NamedTuple):
    reason: str
    pattern: str
    remedy: str
    # A server outlives these, so they explain a failure only when nothing else does.
    survivable: bool = False


SIGNATURES = (
    Signature(
        "gpus_occupied",
        r"Free memory on device .* is less than desired",
        "Another process holds the GPUs' memory. End it, or exclude the node.",
    ),
    Signature(
        "out_of_memory",
        r"OutOfMemoryError|CUDA error: out of memory|HSA_STATUS_ERROR_OUT_OF_RESOURCES",
        "The GPUs ran out of memory. Lower the memory utilisation, the batched tokens or the context; "
        "suspect a changed image.",
    ),
    Signature(
        "kv_cache_too_small",
        r"No available memory for the cache blocks|larger than the available KV cache memory|"
        r"increase --mem-fraction-static|[Rr]aise --mem-fraction-static",
        "The KV cache has no room for one request. Give it more (`kv-cache-memory-bytes`, "
        "`gpu-memory-utilization` or `mem-fraction-static`), use more GPUs, or shorten the context.",
    ),
    Signature(
        "context_too_long",
        r"Error.*is greater than the derived (max_model_len|context_length)|"
        r"Value error, .*is greater than the derived max_model_len",
        "The model has a shorter context than was asked for. Lower `max-model-len` or `context-length`.",
    ),
    Signature(
        "device_assert",
        r"device-side assert",
        "A kernel's assertion failed. With speculative decoding, set `max-num-seqs` lower; else try another "
        "image.",
    ),
    Signature(
        "illegal_address",
        r"CUDA_ERROR_ILLEGAL_ADDRESS|an illegal memory access",
        "A kernel crashed. If it is DeepGEMM, set SGLANG_ENABLE_JIT_DEEPGEMM=0; else try an older image.",
    ),
    Signature(
        "draft_graph_capture",
        r"trtllm_batched_gemm_runner\.cu",
        "Capturing the draft model's graph failed. Cap the batch at 64.",
    ),
    Signature(
        "image_bug",
        r"assert sm_100 <= arch|q2k_indices must be contiguous",
        "A known fault of this image. Pin another.",
    ),
    Signature(
        "port_taken",
        r"Address already in use|couldn't bind HTTP server socket",
        "Another process listens on the port. It was left alone; run again for a new port.",
    ),
    Signature(
        "disk_full",
        r"No space left on device|Disk quota exceeded",
        "A disk on the node is full. Free it, or exclude the node.",
    ),
    Signature(
        "concurrent_import", r"\[ERROR\] File already exists", "Two Enroot imports shared a path. Run again."
    ),
    Signature(
        "node_broken",
        r"pyxis is broken|Kill task failed|spank: required plugin .* failed",
        "The node's container runtime is broken. Exclude the node, and tell its administrator.",
    ),
    Signature(
        "docker_permission",
        r"permission denied .*docker\.sock",
        "This user may not use Docker on the node. Ask for its group, or use Podman or Apptainer.",
    ),
    Signature(
        "pid_limit",
        r"pthread_create failed|can't start new thread",
        "The limit on processes is too low. Raise it (`ulimit -u`, or the cgroup's `pids.max`).",
    ),
    Signature(
        "page_size_mismatch",
        r"Page size mismatch",
        "Prefill and decode disagree. Give both roles the same page size.",
    ),
    Signature(
        "bad_arguments",
        r"unrecognized arguments|invalid choice:|error: argument |Error: .* was removed in SGLang",
        "The engine refused a setting. Check `server.args` and `server.env` against this version.",
    ),
    Signature(
        "no_container_init",
        r"container-init binary not found|lookup init binary|could not find \"catatonit\"|"
        r"\"docker-init\": executable file not found",
        "The runtime lacks its init program. Install `catatonit` for Podman, or `docker-init` for Docker.",
    ),
    Signature(
        "no_gpu_runtime",
        r"could not select device driver|unresolvable CDI devices|failed to discover GPU vendor from CDI|"
        r"Command not found: nvidia-container-cli",
        "The runtime cannot pass GPUs in. Install NVIDIA's container toolkit; for Podman, also run "
        "`nvidia-ctk cdi generate`.",
    ),
    Signature(
        "driver_too_old",
        r"unsatisfied condition: cuda>=|CUDA driver version is insufficient|"
        r"NVIDIA driver on your system is too old",
        "The node's driver is older than the image's CUDA. Use an image built for an older CUDA; "
        "`tokensweep doctor` compares them.",
    ),
    Signature(
        "program_not_found",
        r"^ERROR: cannot start |exec: .*not found|execve\(\): .*No such file|"
        r"python[\d.]*: (No module named|Error while finding module specification)",
        "Install the program, name its environment in `server.venv`, or give the recipe an `image`.",
    ),
    Signature(
        "engine_died",
        r"EngineDeadError|EngineCore encountered a fatal error",
        "The engine died while serving. The lines before this one tell why.",
        True,
    ),
    Signature(
        "context_exceeded",
        r"maximum context length is",
        "Prompts exceed the served context. Raise it, or shorten them.",
        True,
    ),
)
# Where the traceback passes through one of these, an out-of-memory error has a better remedy.
_OUT_OF_MEMORY_IN = {
    "fp8_fp4_paged_mqa_logits": "Its buffer is batched tokens x context x 2 bytes. Batch 4096 tokens.",
    "capture_end": "CUDA graphs do not fit. Size their limits for one rank's load, not the whole server's.",
}
_ANY = re.compile("|".join(f"(?P<{known.reason}>{known.pattern})" for known in SIGNATURES))


class Diagnosis(NamedTuple):
    first_error: str | None
    reason: str | None = None
    remedy: str = ""
    last_line: str | None = None

    def tell(self, event: str, log: Path) -> str:
        otherwise = f"Last line: {self.last_line}" if self.last_line else "Its log shows no error."
        shown = f"First error: {self.first_error}" if self.first_error else otherwise
        return f"{event}. {shown}\n{self.remedy}{self.remedy and ' '}Log: {log}"


def _messages(lines: Iterable[str]) -> Iterator[str]:
    pending: list[str] = []
    for raw in lines:
        if HARMLESS.search(raw) or not (line := _COLOUR.sub("", raw).strip()):
            continue
        if pending:
            cause, ended, _ = _PROCESS_PREFIX.sub("", line).partition(_PYDANTIC_DETAIL)
            pending.append(cause.strip())
            if ended or len(pending) > 3:
                yield ": ".join(pending)
                pending = []
        elif _CONTINUED.search(line):
            pending = [line]
        else:
            yield line
    yield from [": ".join(pending)] * bool(pending)


def _comes_first(pattern: re.Pattern[str], line: str) -> bool:
    """Before the exception's name: its own message may hold any word, as in `ValueError: Warning: ...`."""
    exception = _EXCEPTION.search(line)
    return bool(pattern.search(line[: exception.start()] if exception else line))


def diagnose(log: Path, offset: int = 0) -> Diagnosis:
    """Reads from `offset`, so that what a server logged earlier, and survived, is not blamed."""
    matched: dict[str, str] = {}
    exception = error = last = frame = None
    with log.open(encoding="utf-8", errors="replace") as lines:
        lines.seek(offset)
        for message in _messages(lines):
            last = line = message[:_LONGEST_MESSAGE]
            frame = frame or next((name for name in _OUT_OF_MEMORY_IN if f"in {name}" in line), None)
            if _comes_first(_SOURCE_LINE, line):
                continue
            if match := _ANY.search(line):
                matched.setdefault(str(match.lastgroup), line)
            elif not _comes_first(_WARNING, line):
                exception = exception or (line if _EXCEPTION.search(line) else None)
                error = error or (line if _ERROR.search(line) else None)
    by_reason = {known.reason: known for known in SIGNATURES}
    fatal = [reason for reason in matched if not by_reason[reason].survivable]
    if fatal:
        remedy = (
            _OUT_OF_MEMORY_IN[frame] if frame and fatal[0] == "out_of_memory" else by_reason[fatal[0]].remedy
        )
        return Diagnosis(matched[fatal[0]], fatal[0], remedy)
    for known in SIGNATURES:
        if known.reason in matched:
            return Diagnosis(exception or matched[known.reason], known.reason, known.remedy)
    return Diagnosis(exception or error, last_line=last)
