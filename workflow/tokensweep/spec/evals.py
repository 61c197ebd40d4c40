"""Accuracy evals."""

from typing import Any, Literal

from pydantic import Field

from tokensweep.spec.fields import Count, Share, Text
from tokensweep.spec.measurement import Load, Measurement


class Eval(Measurement):
    concurrency: Count = Field(16, description="Requests at once.")
    min_score: Share | None = Field(None, description="A valid score below this fails the sweep.")
    server: dict[str, Any] = Field({}, description="Changes to the recipe's `server`, for this eval alone.")

    def loads(self) -> list[Load]:
        return [Load(self.concurrency)]

    def estimate_s(self, load: Load) -> float:
        return 3600

    def deadline_s(self, load: Load) -> float:
        return 4 * 3600


class LmEval(Eval):
    METHOD = 1
    NOT_IDENTITY = frozenset({"min_score", "server"})

    kind: Literal["lm-eval"]
    task: Text = Field(description="A task of the harness, or a task file.")


class ToolEvalBench(Eval):
    METHOD = 1
    NOT_IDENTITY = frozenset({"min_score", "server"})

    kind: Literal["tool-eval-bench"]
