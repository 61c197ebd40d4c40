"""The fixed-length workload."""

from typing import Any, Literal

from pydantic import Field

from tokensweep.spec.fields import Count, Positive, Whole
from tokensweep.spec.measurement import Concurrencies, Load, Measurement


class Fixed(Measurement):
    METHOD = 1
    NOT_IDENTITY = frozenset({"concurrency"})

    kind: Literal["fixed"]
    isl: Count = Field(description="Prompt tokens.")
    osl: Count = Field(description="Reply tokens.")
    concurrency: Concurrencies = Field(description="A number, a list, or a doubling range `{start, end}`.")
    requests: Count | None = Field(None, description="Measured requests. Default: ten per stream.")
    duration: Positive | None = Field(None, description="Seconds to send for, in place of `requests`.")
    warmup: Whole | None = Field(None, description="Requests before the window. Default: two per stream.")

    def loads(self) -> list[Load]:
        return [Load(concurrency) for concurrency in self.concurrency]

    def estimate_s(self, load: Load) -> float:
        return self.duration or 600

    def deadline_s(self, load: Load) -> float:
        return 4 * self.estimate_s(load)

    def variables(self) -> dict[str, Any]:
        return {"isl": self.isl, "osl": self.osl}

    def context_tokens(self) -> int:
        return self.isl + self.osl
