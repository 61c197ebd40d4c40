"""One recipe, or one variant of it, as servers and points."""

from functools import cache
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from tokensweep.errors import InputError, KeyProblem
from tokensweep.files import fingerprint
from tokensweep.pipeline.plan.identity import Identifier
from tokensweep.pipeline.plan.recipe import BASE, Recipe
from tokensweep.pipeline.plan.recipes import Document
from tokensweep.power.sampling.policy import refusal
from tokensweep.servers.engines.blanks import Template
from tokensweep.servers.engines.render import render_server
from tokensweep.spec.document import merge
from tokensweep.spec.engines import ENGINES
from tokensweep.spec.expressions import has_expression
from tokensweep.spec.fields import locate
from tokensweep.spec.measurement import Load, Measurement
from tokensweep.spec.server import ServerSpec
from tokensweep.spec.site import Site
from tokensweep.spec.validation import validate, where
from tokensweep.store.cache.tokenizers import stands_alone
from tokensweep.store.plan import Model, Point, Server
from tokensweep.store.typed import frozen

_NOT_IN_A_VARIANT = ("name", "extends", "variants", "profile", "capacity", *Recipe.search_keys())


def _without_replaced_image(keys: dict[str, Any], patch: dict[str, Any]) -> dict[str, Any]:
    """A variant's `image` takes the place of the recipe's `build`, and the other way round."""
    own = patch.get("server")
    for given, replaced in (("image", "build"), ("build", "image")):
        if isinstance(own, dict) and own.get(given):
            keys = merge(keys, {"server": {replaced: None}})
    return keys


class Variant:
    def __init__(
        self, document: Document, name: str, patch: dict[str, Any], site: Site, identifier: Identifier
    ) -> None:
        for key in _NOT_IN_A_VARIANT:
            if key in patch:
                place = where(document.keys, ["variants", name, key], document.source)
                raise InputError(f"{place}: a variant cannot set this key. Remove it.")
        self.document, self.name, self.site, self._identifier = document, name, site, identifier
        self.source = document.source
        self.keys = merge(_without_replaced_image(document.keys, patch), patch)
        # The base has checked the variants' names, and a matrix has thousands.
        own = self.keys if name == BASE else merge(self.keys, {"variants": None})
        self.recipe = validate(Recipe, own, self.source)
        self.folder = document.name if name == BASE else f"{document.name}@{name}"
        self.servers: dict[str, Server] = {}
        self._model = self._resolve_model()
        self._mentions = cache(repr(self.keys["server"]).__contains__)
        self._rendered: dict[Any, Server] = {}
        self._templates: dict[Any, Template] = {}
        self._specs: dict[tuple[str, str], tuple[Measurement, dict[str, Any], str]] = {}

    def refuse(self, location: tuple[str | int, ...], message: str) -> InputError:
        variant = "" if self.name == BASE else f" (variant {self.name})"
        key = ".".join(map(str, location))
        place = where(self.keys, location, self.source).partition(": ")[0]
        return InputError(f"{place}: {key}{variant}: {message.rstrip('.')}.")

    def _source_of(self, key: str) -> str:
        written = self.keys["model"][key]
        name = self.site.models.get(str(written)) or written
        if not isinstance(name, str) or not name.strip():
            raise self.refuse(("model", key), f"expected a hub id or a folder, found {name!r}")
        if path := self._identifier.local_path(name, getattr(name, "folder", None)):
            return path
        if name.startswith("."):
            raise self.refuse(
                ("model", key), f"{locate(name)} does not exist. The path starts at the recipe's folder"
            )
        return str(name)

    def _resolve_model(self) -> Model:
        spec, source = self.recipe.model, self._source_of("id")
        tokenizer = self._source_of("tokenizer") if spec.tokenizer else source
        is_file = tokenizer.startswith("/") and Path(tokenizer).is_file()
        if is_file and not (spec.tokenizer and stands_alone(Path(tokenizer))):
            tokenizer = str(Path(tokenizer).parent)
        return Model(
            id=source,
            revision=spec.revision,
            precision=spec.precision,
            tokenizer=tokenizer,
            tokenizer_revision=spec.revision if tokenizer == source else None,
        )

    def server(self, variables: dict[str, Any], eval_name: str | None = None) -> Server:
        patch = self.keys["evals"][eval_name].get("server") if eval_name else None
        # Most servers mention no per-point name, and are rendered once for all their points.
        mentioned = tuple([item for item in variables.items() if self._mentions(item[0])])
        key = (eval_name, mentioned)
        if key not in self._rendered:
            spec = self.recipe.server
            if patch:
                patched = merge(_without_replaced_image(self.keys, {"server": patch}), {"server": patch})
                spec = validate(ServerSpec, patched, self.source, at=["server"])
            if spec.build and spec.image:
                raise self.refuse(("server", "build"), "takes the place of `image`. Keep one")
            if build := spec.build and spec.engine != "endpoint" and self._identifier.build(spec.build):
                spec = spec.model_copy(update={"image": build.image})
            template = None if eval_name else self._template(spec, variables, mentioned)
            filled = template and template.at(variables["concurrency"])
            try:
                server = filled or render_server(
                    spec, self._model, self.site, variables, for_eval=bool(eval_name)
                )
            except KeyProblem as problem:
                raise self.refuse(("server", *problem.location), problem.message) from None
            if build and any(process.image == build.image for process in server.processes):
                told = {f"build.{name}": pin for name, pin in build.pins.items()}
                told["build.context"] = build.content
                server = replace(server, build=build, description=server.description | told)
            server = self._rendered[key] = self._identifier.identify(server, self.site, filled and template)
            self.servers.setdefault(server.fingerprint, server)
        return self._rendered[key]

    def _template(
        self, spec: ServerSpec, variables: dict[str, Any], mentioned: tuple[Any, ...]
    ) -> Template | None:
        def rendered(concurrency: Any) -> Server:
            names = variables | {"concurrency": concurrency}
            return render_server(spec, self._model, self.site, names, for_eval=False)

        others = tuple(item for item in mentioned if item[0] != "concurrency")
        # A plug-in may test a flag in a way that a blank cannot notice.
        if others == mentioned or spec.engine not in ENGINES.built_in:
            return None
        if others not in self._templates:
            self._templates[others] = Template(rendered)
        return self._templates[others]

    def _spec(self, group: str, name: str, load: Load) -> tuple[Measurement, dict[str, Any], str]:
        """The spec at this load, its dump, and its id."""
        if (group, name) in self._specs:
            return self._specs[group, name]
        spec: Measurement = getattr(self.recipe, group)[name]
        if varies := has_expression(self.keys[group][name]):
            spec = validate(type(spec), self.keys, self.source, at=[group, name], variables=load._asdict())
        found = spec, spec.model_dump(mode="json", exclude={"server"}), fingerprint(spec.identity())
        if not varies:
            self._specs[group, name] = found
        return found

    def spec_at(self, workload: str, load: Load) -> Measurement:
        return self._spec("workloads", workload, load)[0]

    def chosen_workload(self, key: str) -> str:
        """The one that `search`, `tune` or `profile` is about."""
        named, known = getattr(self.recipe, key).workload, list(self.recipe.workloads)
        if named in known or (named is None and len(known) == 1):
            return str(named or known[0])
        raise self.refuse(
            (key, "workload"), f"name one of the recipe's workloads: {', '.join(known) or 'it has none'}"
        )

    def point(self, group: str, name: str, load: Load, repeat: int = 1) -> Point:
        is_eval = group == "evals"
        spec, dump, workload_id = self._spec(group, name, load)
        server = self.server(load._asdict() | spec.variables(), name if is_eval else None)
        if problem := spec.overflow(server.context_tokens):
            raise self.refuse((group, name), problem)
        if not is_eval and (problem := refusal(self.recipe.power, self.site.power.source, server)):
            raise self.refuse(("power",), problem)
        folder = f"{self.folder}/evals/{name}" if is_eval else f"{self.folder}/{name}/{load.label}"
        # Without the other loads, so that adding one changes no other point.
        own = {key: [value] for key, value in load._asdict().items() if isinstance(dump.get(key), list)}
        return Point(
            folder=folder if repeat == 1 else f"{folder}@{repeat}",
            recipe=self.document.name,
            variant=self.name,
            name=name,
            kind=spec.kind,
            is_eval=is_eval,
            concurrency=load.concurrency,
            rate=load.rate,
            speed=load.speed,
            repeat=repeat,
            stored_spec=frozen(dump | own),
            method=spec.METHOD,
            workload_id=workload_id,
            server=server.fingerprint,
            fingerprint=fingerprint([server.fingerprint, workload_id, load.identity, repeat]),
            estimate_s=spec.estimate_s(load),
            shortest_s=spec.shortest_s(load),
            deadline_s=spec.deadline_s(load),
            power="off" if is_eval else self.recipe.power,
            labels=self.recipe.labels,
        )

    def cases(self) -> list[tuple[str, str, Load]]:
        return [
            (group, name, load)
            for group in ("workloads", "evals")
            for name, spec in getattr(self.recipe, group).items()
            for load in spec.loads()
        ]
