"""A server's fingerprint: everything declared that can change a measurement, and nothing else."""

import hashlib
import json
from pathlib import Path

import msgspec
from msgspec.structs import replace

from tokensweep.cache.pins import Pins
from tokensweep.files import content_id
from tokensweep.run.plan import Server
from tokensweep.spec.site import Site


class Identifier:
    """A local model or image is known by its content, so moving it measures nothing again.

    Where the run has pinned that content, the pin is used: it is what the stored evidence was measured on.
    """

    def __init__(self, pins: Pins | None = None) -> None:
        self._pins = pins
        self._contents: dict[str, str] = {}

    def _content(self, path: str) -> str:
        if path not in self._contents:
            pinned = self._pins.peek(path) if self._pins else None
            self._contents[path] = pinned or (content_id(Path(path)) if Path(path).exists() else path)
        return self._contents[path]

    def identify(self, server: Server, site: Site) -> Server:
        declared = [
            server.engine,
            server.model,
            server.url,
            server.served_name,
            [replace(process, probes=[]) for process in server.processes],
            server.nodes,
            server.gpus,
            server.headers,
            [site.gpu, site.vendor, site.architecture],
        ]
        text = msgspec.json.encode(declared, order="deterministic").decode()
        named = {server.model.id, server.model.tokenizer, *(process.image for process in server.processes)}
        for path in sorted((name for name in named if name and name.startswith("/")), key=len, reverse=True):
            text = text.replace(json.dumps(path, ensure_ascii=False)[1:-1], self._content(path))
        return replace(server, fingerprint=hashlib.sha256(text.encode()).hexdigest()[:16])
