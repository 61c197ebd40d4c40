"""Where a site's power readings come from."""

from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from tokensweep.spec.fields import Positive, Strict, Text, locate


def _beside_the_site(word: Any) -> Any:
    if not (isinstance(word, str) and word.startswith(("./", "../"))):
        return word
    if not (path := locate(word)).exists():
        raise ValueError(f"{path} does not exist. A relative path starts at the file that names it")
    return str(path)


def _http(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
        raise ValueError("expected an address without a user name, such as http://127.0.0.1:9400/metrics")
    return url


class PowerSource(Strict):
    source: Literal["auto", "none", "nvml", "amd-smi", "dcgm", "script"] = Field(
        "auto", description="`auto` is NVML or amd-smi, by the site's `vendor`."
    )
    command: list[Annotated[Text, BeforeValidator(_beside_the_site)]] = Field(
        [],
        description="Runs on each node: the meter for `script`, or for `dcgm` an exporter that is not "
        "running yet. A word that starts with `./` is a path beside the site's file.",
    )
    url: Annotated[Text, AfterValidator(_http)] = Field(
        "http://127.0.0.1:9400/metrics", description="For `dcgm`: the exporter, as each node reaches its own."
    )
    interval: Positive = Field(1, ge=0.02, le=2, description="Seconds between samples.")
    ready_timeout: Positive = Field(60, description="Seconds from a collector's start to its first samples.")
    stop_timeout: Positive = Field(5, description="Seconds to wait for samples past a window's end.")

    @model_validator(mode="after")
    def _command_fits_source(self) -> Self:
        if self.source == "script" and not self.command:
            raise ValueError("`source: script` needs the meter's `command`. Add it")
        if self.command and self.source not in ("script", "dcgm"):
            raise ValueError(f"`source: {self.source}` runs no `command`. Use `source: script`, or remove it")
        return self
