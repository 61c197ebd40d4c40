"""Asks an OCI registry what a tag stands for."""

import base64
import hashlib
import json
import os
import re
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path
from typing import NamedTuple

from tokensweep.errors import Fault

DEBIAN_NAMES = {"x86_64": "amd64", "aarch64": "arm64"}
_DOCKER_HUB = "registry-1.docker.io"
_REFERENCE = re.compile(
    r"(?:docker://)?(?:(?P<registry>localhost|"
    r"[\w-]+(?:[.:][\w-]+)+)[/#])?(?P<repository>[a-z0-9][a-z0-9._/-]*)"
    r"(?::(?P<tag>\w[\w.-]*))?(?:@(?P<digest>sha256:[0-9a-f]{64}))?"
)
_ACCEPT = ", ".join(
    f"application/vnd.{kind}+json"
    for kind in (
        "oci.image.index.v1",
        "oci.image.manifest.v1",
        "docker.distribution.manifest.list.v2",
        "docker.distribution.manifest.v2",
    )
)
_TIMEOUT_S = 30


class Reference(NamedTuple):
    registry: str
    repository: str
    # A tag, or `sha256:...`.
    version: str

    @classmethod
    def parse(cls, text: str) -> "Reference":
        if not (match := _REFERENCE.fullmatch(text)):
            raise Fault(
                "bad_image", f"{text!r} is neither an image name nor an image file. Correct `server.image`."
            )
        registry, repository = match["registry"], match["repository"]
        if registry in (None, "docker.io", "index.docker.io"):
            registry, repository = _DOCKER_HUB, repository if "/" in repository else f"library/{repository}"
        return cls(registry, repository, match["digest"] or match["tag"] or "latest")

    @property
    def is_loopback(self) -> bool:
        return self.registry.partition(":")[0] in ("localhost", "127.0.0.1")

    def __str__(self) -> str:
        registry = "docker.io" if self.registry == _DOCKER_HUB else self.registry
        return f"{registry}/{self.repository}{'@' if ':' in self.version else ':'}{self.version}"


def _login(registry: str) -> str | None:
    """From REGISTRY_USERNAME and REGISTRY_PASSWORD if REGISTRY names it, else from `docker login`."""
    if os.environ.get("REGISTRY") == registry and "REGISTRY_PASSWORD" in os.environ:
        pair = f"{os.environ.get('REGISTRY_USERNAME', '')}:{os.environ['REGISTRY_PASSWORD']}"
        return f"Basic {base64.b64encode(pair.encode()).decode()}"
    config = Path(os.environ.get("DOCKER_CONFIG", "~/.docker")).expanduser() / "config.json"
    logins = json.loads(config.read_bytes()).get("auths", {}) if config.exists() else {}
    stored = logins.get("https://index.docker.io/v1/" if registry == _DOCKER_HUB else registry, {}).get(
        "auth"
    )
    return stored and f"Basic {stored}"


def _get(url: str, authorization: str | None) -> bytes:
    request = urllib.request.Request(url, headers={"Accept": _ACCEPT})
    if authorization:
        request.add_unredirected_header("Authorization", authorization)
    with urllib.request.urlopen(request, timeout=_TIMEOUT_S) as reply:
        return bytes(reply.read())


def _manifest(image: Reference) -> bytes:
    scheme = "http" if image.is_loopback else "https"
    url = f"{scheme}://{image.registry}/v2/{image.repository}/manifests/{image.version}"
    try:
        return _get(url, None)
    except urllib.error.HTTPError as refusal:
        if refusal.code != 401:
            raise
        challenge = refusal.headers.get("WWW-Authenticate", "")
    if not challenge.lower().startswith("bearer"):
        return _get(url, _login(image.registry))
    fields = {"scope": f"repository:{image.repository}:pull"} | dict(
        re.findall(r'(\w+)="([^"]*)"', challenge)
    )
    grant = json.loads(
        _get(f"{fields.pop('realm')}?{urllib.parse.urlencode(fields)}", _login(image.registry))
    )
    return _get(url, f"Bearer {grant.get('token') or grant['access_token']}")


def resolve_digest(image: Reference, architecture: str) -> str:
    """Of the manifest for that architecture, where the tag covers several."""
    try:
        manifest = _manifest(image)
    except OSError as error:
        if getattr(error, "code", None) in (401, 403, 404):
            remedy = "Check the tag; for a private image, log in (docs/clusters.md)"
            raise Fault("image_not_found", f"The registry has no {image} ({error}). {remedy}.") from None
        remedy = "Check the network, or name a local image file"
        raise Fault("registry_unavailable", f"Cannot reach {image.registry} ({error}). {remedy}.") from None
    if (choices := json.loads(manifest).get("manifests")) is None:
        return f"sha256:{hashlib.sha256(manifest).hexdigest()}"
    for choice in choices:
        platform = choice.get("platform", {})
        if (platform.get("os"), platform.get("architecture")) == ("linux", DEBIAN_NAMES[architecture]):
            return str(choice["digest"])
    raise Fault("image_not_found", f"{image} has no build for {architecture}. Choose an image that has.")
