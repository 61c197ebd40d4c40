"""Seeded sweeps with known noise, judged by the real comparison. `main` prints the manual's table."""

import random
from collections import Counter

from tokensweep.analysis.compare.judge import judge
from tokensweep.analysis.summarize.row import SummaryRow
from tokensweep.spec.verdict import Margins

LOADS = (1, 2, 4, 8, 16, 32, 64, 128)
WITHIN = 0.005
MARGINS = Margins(throughput=0.03, latency=0.03, tail_latency=0.03, energy=0.03, ttft_ms=0)
TIMES = (
    *("ttft_p50_ms", "ttft_p90_ms", "ttft_p99_ms", "tpot_p50_ms", "tpot_p90_ms", "tpot_p99_ms"),
    *("e2el_p50_ms", "j_per_output_token"),
)
FIGURES = ("output_tokens_per_s", *TIMES)


def sweep(draw, side, repeats, noise, *, shared, loads=LOADS, slow=None, recipe="r"):
    """`shared`: a repeat's points are on one boot, and share its luck. Each figure has luck of its own, and a
    slowdown touches throughput alone: the hardest case for false alarms, and for catching it."""
    rows = []
    for repeat in range(1, repeats + 1):
        for load in loads:
            if load == loads[0] or not shared:
                boot = f"{side}-{recipe}-{repeat}-{load}"
                luck = {name: draw.lognormvariate(0, noise) for name in FIGURES}
            figures = {name: 100 * luck[name] * draw.lognormvariate(0, WITHIN) for name in FIGURES}
            figures["output_tokens_per_s"] *= 0.9 if load == slow else 1
            place = {"recipe": recipe, "workload": "w", "concurrency": load, "repeat": repeat, "boot": boot}
            known = {"basis": {"kind": "fixed"}, "error_shares": dict.fromkeys(FIGURES, WITHIN)}
            rows.append(SummaryRow(status="valid", **known, **place, **figures))
    return rows


def verdicts(trials, repeats, noise, *, shared, slow=None, margins=MARGINS):
    """The share of each verdict. `caught` counts only a regression at the point that was slowed."""
    draw, counts = random.Random(f"{repeats} {noise} {shared} {slow}"), Counter()
    for _ in range(trials):
        old = sweep(draw, "old", repeats, noise, shared=shared)
        comparison = judge(old, sweep(draw, "new", repeats, noise, shared=shared, slow=slow), margins)
        counts[comparison.verdict] += 1
        counts["caught"] += any(
            p.verdict == "regression" and p.concurrency == slow for p in comparison.points
        )
    return {name: counts[name] / trials for name in ("pass", "regression", "inconclusive", "caught")}


def main(trials=500):
    print("| Repeats | Boot noise | False alarm | Caught | Slowdown passes | Identical passes |")
    print("|--:|--:|--:|--:|--:|--:|")
    for repeats in (1, 3, 5):
        for noise in (0.01, 0.02, 0.03):
            same, slowed = (
                [verdicts(trials, repeats, noise, shared=shared, slow=slow) for shared in (True, False)]
                for slow in (None, 16)
            )
            usual = [verdicts(trials, repeats, noise, shared=s, margins=Margins()) for s in (True, False)]
            columns = ((same, "regression"), (slowed, "caught"), (slowed, "pass"), (usual, "pass"))
            cells = (" / ".join(f"{shares[name]:.1%}" for shares in both) for both, name in columns)
            print(f"| {repeats} | {noise:.0%} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
