"""`kind: tool-eval-bench`: scripted conversations that test tool calling."""

from pathlib import Path

from tokensweep.cache.store import Store
from tokensweep.evals.harness import LOCKS, REPLY_TOKENS, code_id, examine, login_node, rehearse
from tokensweep.evals.scoring import derive
from tokensweep.run.capture import Capture
from tokensweep.run.evidence import Window
from tokensweep.run.plan import Point, Server

__all__ = ["capture", "derive", "prepare"]

_DRIVER = "tool_eval_bench_driver.py"
_LOCK = LOCKS / "tool-eval-bench.txt"


def prepare(point: Point, server: Server, store: Store, salt: str) -> dict[str, str]:
    job = {"action": "rehearse"} | {key: point.spec[key] for key in ("scenarios", "limit", "max_turns")}

    def build(folder: Path) -> None:
        subject = f"{point.recipe}: evals.{point.name}.scenarios"
        rehearse(login_node(store).environment(_LOCK), _DRIVER, job | {"out": str(folder)}, subject)

    python = store.environment(_LOCK)
    entry = store.entry("evals", "tool-eval-bench", [code_id(_LOCK), job], build)
    return {"python": str(python), "paper": str(entry)}


def capture(capture: Capture) -> Window:
    spec = capture.point.spec
    job = {"action": "ask", "max_turns": spec["max_turns"], "max_tokens": spec["max_tokens"] or REPLY_TOKENS}
    return examine(capture, _DRIVER, job)
