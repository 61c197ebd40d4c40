"""InferenceX's row identity: what `export` writes, and what pairs an imported result with another."""

from typing import Any

from tokensweep.run.plan import Point, Server


def identity_of(point: Point, server: Server, site: dict[str, Any]) -> dict[str, str]:
    known = {"model": server.model.id, "hw": site.get("gpu"), "isl": point.spec.get("isl")}
    return {name: str(value) for name, value in known.items() if value is not None}
