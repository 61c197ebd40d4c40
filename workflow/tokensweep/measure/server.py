"""The server's own /metrics over a window, from what `client.scrape` sampled."""

from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import msgspec

from tokensweep.client.table import SCRAPES_FILE, Scrape
from tokensweep.results.point import ServerMetrics
from tokensweep.run.evidence import Window

_KV_USE = (
    "vllm:kv_cache_usage_perc",
    "vllm:gpu_cache_usage_perc",
    "sglang:token_usage",
    "llamacpp:kv_cache_usage_ratio",
)


class Observed(NamedTuple):
    """By the names that `client.scrape.parse` gives."""

    # How far each counter rose, summed over the servers.
    rises: dict[str, float]
    # Each gauge's samples inside the window.
    levels: dict[str, list[float]]

    def ratio(self, above: str, below: str) -> float | None:
        return (
            self.rises[above] / self.rises[below] if above in self.rises and self.rises.get(below) else None
        )


def observe(folder: Path, window: Window) -> Observed:
    """Counters come from the samples on either side of the window, and are left out where one was reset."""
    path = folder / SCRAPES_FILE
    by_source: dict[int, list[Scrape]] = defaultdict(list)
    for scrape in msgspec.json.Decoder(Scrape).decode_lines(path.read_bytes() if path.exists() else b""):
        by_source[scrape.source].append(scrape)
    rises: dict[str, float] = defaultdict(float)
    levels: dict[str, list[float]] = defaultdict(list)
    unknown = set()
    for scrapes in by_source.values():
        before = next((scrape for scrape in reversed(scrapes) if scrape.time_s <= window.start_s), None)
        after = next((scrape for scrape in scrapes if scrape.time_s >= window.end_s), None)
        for name in (name for name in (after or scrapes[-1]).values if "_total" in name):
            # A labelled counter appears only once it has been raised.
            if before and after and (rise := after.values[name] - before.values.get(name, 0)) >= 0:
                rises[name] += rise
            else:
                unknown.add(name)
        for scrape in scrapes:
            for name, value in scrape.values.items():
                if window.start_s < scrape.time_s < window.end_s and "_total" not in name:
                    levels[name].append(value)
    return Observed({name: rise for name, rise in rises.items() if name not in unknown}, dict(levels))


def _first(*values: float | None) -> float | None:
    return next((value for value in values if value is not None), None)


def server_metrics(seen: Observed) -> ServerMetrics | None:
    rises, levels = seen
    kv_use = [value for name in _KV_USE for value in levels.get(name, ())]
    # llama.cpp counts only the prompt tokens that it computed.
    reused = rises.get("llamacpp:prompt_tokens_cached_total")
    prompted = (reused or 0) + rises.get("llamacpp:prompt_tokens_total", 0)
    accepted = _first(
        *(
            seen.ratio(
                f"{engine}:spec_decode_num_accepted_tokens_total", f"{engine}:spec_decode_num_drafts_total"
            )
            for engine in ("vllm", "llamacpp")
        )
    )
    lengths = [value for value in levels.get("sglang:spec_accept_length", ()) if value]
    preempted = _first(
        rises.get("vllm:num_preemptions_total"), rises.get("sglang:num_retracted_requests_total")
    )
    found = ServerMetrics(
        cache_hit_share=_first(
            seen.ratio("vllm:prefix_cache_hits_total", "vllm:prefix_cache_queries_total"),
            seen.ratio("sglang:cached_tokens_total", "sglang:prompt_tokens_total"),
            reused / prompted if reused is not None and prompted else None,
        ),
        kv_use_mean_share=fmean(kv_use) if kv_use else None,
        kv_use_peak_share=max(kv_use, default=None),
        preemptions=None if preempted is None else int(preempted),
        acceptance_length=1 + accepted if accepted is not None else fmean(lengths) if lengths else None,
    )
    return None if found == ServerMetrics() else found
