"""The AgentX trace replay."""

from typing import Literal

from pydantic import Field

from tokensweep.spec.fields import Positive
from tokensweep.spec.measurement import Concurrencies, Load, Measurement


class AgentX(Measurement):
    METHOD = 1
    NOT_IDENTITY = frozenset({"concurrency"})

    kind: Literal["agentx"]
    concurrency: Concurrencies = Field(description="Lanes.")
    duration: Positive = Field(3600, description="Seconds in the window.")

    def loads(self) -> list[Load]:
        return [Load(concurrency) for concurrency in self.concurrency]

    def estimate_s(self, load: Load) -> float:
        return 2 * self.duration

    def deadline_s(self, load: Load) -> float:
        return 3 * self.duration
