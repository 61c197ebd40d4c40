"""NVIDIA GPUs, through a DCGM exporter on the node."""

import subprocess
from collections.abc import Iterator
from http.client import HTTPException
from urllib.request import ProxyHandler, build_opener

from prometheus_client.parser import text_string_to_metric_families

from tokensweep.errors import Fault
from tokensweep.telemetry.samples import Order, Sample, throttle_reasons

_POWER = "DCGM_FI_DEV_POWER_USAGE"
_METRICS = {
    _POWER: "power",
    "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION": "millijoules",
    "DCGM_FI_DEV_SM_CLOCK": "clock",
    "DCGM_FI_DEV_MEM_CLOCK": "memory_clock",
    "DCGM_FI_DEV_GPU_TEMP": "temperature",
    "DCGM_FI_DEV_GPU_UTIL": "utilization",
    "DCGM_FI_DEV_CLOCKS_EVENT_REASONS": "mask",
    "DCGM_FI_DEV_CLOCK_THROTTLE_REASONS": "mask",
}
_TIMEOUT_S = 2
_MOST_BYTES = 16 << 20


def parse(text: str, gpus: list[str]) -> Iterator[Sample]:
    # The parser is the sidecar's main cost, so it gets only the lines that are kept.
    wanted = [line for line in text.splitlines() if line.partition("{")[0] in _METRICS]
    values: dict[str, dict[str, float]] = {}
    for family in text_string_to_metric_families("\n".join(wanted)):
        for metric in family.samples:
            if (uuid := metric.labels.get("UUID", "")) in gpus:
                if metric.labels.get("GPU_I_ID"):
                    raise Fault(
                        "collector_died", f"{uuid} is split by MIG, and a slice has no power of its own"
                    )
                values.setdefault(uuid, {})[_METRICS[metric.name]] = metric.value
    for uuid, found in values.items():
        yield Sample(
            gpu=uuid,
            power_w=found.get("power"),
            field=_POWER,
            energy_j=found["millijoules"] / 1000 if "millijoules" in found else None,
            clock_mhz=found.get("clock"),
            memory_clock_mhz=found.get("memory_clock"),
            temperature_c=found.get("temperature"),
            utilization_percent=found.get("utilization"),
            throttle=throttle_reasons(int(found["mask"])) if "mask" in found else None,
        )


class Meter:
    def __init__(self, order: Order) -> None:
        self._order = order
        # A site's proxy would answer with another machine's GPUs, or not at all.
        self._opener = build_opener(ProxyHandler({}))
        self._exporter = subprocess.Popen(order.command) if order.command else None

    def read(self) -> Iterator[Sample]:
        if self._exporter and self._exporter.poll() is not None:
            raise Fault("collector_died", f"the exporter exited with status {self._exporter.returncode}")
        try:
            with self._opener.open(self._order.url, timeout=_TIMEOUT_S) as reply:
                samples = list(parse(reply.read(_MOST_BYTES).decode(), self._order.gpus))
        except (OSError, HTTPException, ValueError) as error:  # It may be starting, or back in a moment.
            print(f"{self._order.url}: {error}", flush=True)
            return
        yield from samples
