"""The one interface behind every workload and eval."""

import pkgutil
from importlib import import_module
from typing import TYPE_CHECKING, Protocol, cast

if TYPE_CHECKING:
    from pathlib import Path

    from tokensweep.cache.store import Store
    from tokensweep.results.outcome import Outcome
    from tokensweep.run.capture import Capture
    from tokensweep.run.evidence import Window
    from tokensweep.run.plan import Point, Server
    from tokensweep.spec.measurement import Measurement

# Imported on demand: a derived rule has half a second, and needs one of them.
_MODULES = {
    "fixed": "tokensweep.workloads.fixed",
    "agentx": "tokensweep.workloads.agentx",
    "lm-eval": "tokensweep.evals.lm_eval",
    "tool-eval-bench": "tokensweep.evals.tool_eval_bench",
    "collectives": "tokensweep.collectives.case",
    "imported": "tokensweep.exchange.imported",
}
_SPECS = {
    "fixed": ("tokensweep.spec.fixed", "Fixed"),
    "agentx": ("tokensweep.spec.agentx", "AgentX"),
    "lm-eval": ("tokensweep.spec.evals", "LmEval"),
    "tool-eval-bench": ("tokensweep.spec.evals", "ToolEvalBench"),
    "collectives": ("tokensweep.spec.collectives", "Case"),
}


class Kind(Protocol):
    def prepare(self, point: "Point", server: "Server", store: "Store", salt: str) -> dict[str, str]:
        """Before any GPU is booked: fetches and builds all that `capture` needs, and names it.

        Containers see the assets whose names start with `mount:`.
        `salt` differs between any two captures that could meet the same prefix cache.
        """

    def capture(self, capture: "Capture") -> "Window":
        """In the allocation, in a process of its own, offline: writes raw evidence and judges nothing.

        Raises `Fault` where the capture did not complete, which alone makes a rerun measure it again.
        """

    def derive(self, point: "Point", server: "Server", evidence: "Path") -> "Outcome":
        """From a completed attempt's folder alone. Any reason in the result makes it invalid."""


def kind(name: str) -> Kind:
    return cast(Kind, import_module(_MODULES[name]))


def spec_of(name: str) -> "type[Measurement]":
    module, model = _SPECS[name]
    return cast("type[Measurement]", getattr(import_module(module), model))


def preload(name: str) -> None:
    """Imports all of a kind's code, which it otherwise leaves until it is needed."""
    spec_of(name).model_rebuild()
    package = import_module(_MODULES[name])
    for module in pkgutil.iter_modules(getattr(package, "__path__", ())):
        import_module(f"{package.__name__}.{module.name}")
