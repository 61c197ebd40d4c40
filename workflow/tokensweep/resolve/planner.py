"""Recipes and a site in, the plan out. No network, and nothing is written."""

from collections.abc import Iterable
from pathlib import Path

from tokensweep.cache.pins import Pins
from tokensweep.errors import InputError
from tokensweep.resolve import recipes
from tokensweep.resolve.identity import Identifier
from tokensweep.resolve.sites import load_site
from tokensweep.resolve.variant import Variant
from tokensweep.run.plan import Plan
from tokensweep.source import source
from tokensweep.spec.fields import plain
from tokensweep.spec.recipe import BASE
from tokensweep.spec.site import Site

MAX_POINTS = 50_000


def make_plan(patterns: Iterable[str], site_name: str, pins: Pins | None = None) -> Plan:
    site = load_site(site_name)
    plan = Plan(site_name=Path(site_name).stem, site=site.model_dump(mode="json"), source=source())
    identifier = Identifier(pins)
    for document in recipes.read_all(recipes.find(patterns)):
        _add_recipe(plan, document, site, identifier)
        plan.recipes[document.name] = plain(document.keys)
    return plan


def _add_recipe(plan: Plan, document: recipes.Document, site: Site, identifier: Identifier) -> None:
    base = Variant(document, BASE, {}, site, identifier)
    patches = document.keys.get("variants", {})
    _check_size(plan, document, len(base.cases()) * base.recipe.repeats * (1 + len(patches)))
    if base.recipe.todo:
        plan.todo[document.name] = f"{document.source}: todo: {base.recipe.todo}"
    for variant in (
        base,
        *(Variant(document, name, patch or {}, site, identifier) for name, patch in patches.items()),
    ):
        cases, repeats = variant.cases(), range(1, variant.recipe.repeats + 1)
        _check_size(plan, document, len(cases) * len(repeats))
        if not cases and not variant.recipe.todo:
            raise variant.refuse(("workloads",), "there is nothing to measure. Add a workload or an eval")
        if not cases:
            variant.server({"concurrency": 1, "rate": None})
        plan.points += [variant.point(*case, repeat) for repeat in repeats for case in cases]
        plan.servers.update(variant.servers)


def _check_size(plan: Plan, document: recipes.Document, more: int) -> None:
    if len(plan.points) + more > MAX_POINTS:
        raise InputError(
            f"{document.source}: brings the run to {len(plan.points) + more:,} points, and the limit is "
            f"{MAX_POINTS:,}. Use fewer concurrencies, variants or repeats, or several runs."
        )
