"""Where a site's power readings come from."""

from typing import Literal

from pydantic import Field

from tokensweep.spec.fields import Strict


class PowerSource(Strict):
    source: Literal["auto", "none", "nvml", "amd-smi", "dcgm"] = Field(
        "auto", description="`auto` is NVML or amd-smi, by the site's `vendor`."
    )
