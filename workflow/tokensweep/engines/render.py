"""From a recipe's `server` to the exact processes of one boot."""

from pathlib import PurePath
from typing import Any

from tokensweep.engines.flags import command_line, flag_name
from tokensweep.errors import KeyProblem
from tokensweep.run.plan import Model, Probe, Process, Server
from tokensweep.spec.expressions import render
from tokensweep.spec.server import ServerSpec
from tokensweep.spec.site import Site

_LAUNCH = {
    "vllm": ["vllm", "serve", "@model_path@", "--served-model-name"],
    "sglang": [
        "python3",
        "-m",
        "sglang.launch_server",
        "--model-path",
        "@model_path@",
        "--served-model-name",
    ],
    "llamacpp": [
        "@python@",
        "-m",
        "tokensweep.engines.llamacpp_server",
        "--model",
        "@model_path@",
        "--alias",
    ],
}


def render_server(
    spec: ServerSpec, model: Model, site: Site, variables: dict[str, Any], *, for_eval: bool
) -> Server:
    name = spec.served_name or (PurePath(model.id).name if model.id.startswith("/") else model.id)
    gpus = spec.gpus or 0
    names = variables | {"port": "@port@", "host": "@host.0@", "python": "@python@"}
    names |= {"model_path": "@model_path@", "model": name, "gpus": gpus}
    try:
        flags = {flag_name(key): value for key, value in render(spec.args, names).items()}
        env = site.env | {key: str(value) for key, value in render(spec.env, names).items()}
        argv = [str(word) for word in render(spec.command or [], names)]
    except ValueError as error:
        raise KeyProblem((), str(error)) from None
    url = (spec.url or "http://@host.0@:@port@").rstrip("/").removesuffix("/v1")
    if spec.engine in _LAUNCH:
        argv = [*_LAUNCH[spec.engine], name, "--host", "@host.0@", "--port", "@port@"]
    image = spec.image and (site.images.get(spec.image) or spec.image)
    process = Process(
        name="server",
        role="aggregated",
        argv=argv + command_line(flags),
        env=env,
        image=image,
        gpus=list(range(gpus)),
        probes=[Probe(url=f"{url}/v1/models" if spec.engine == "command" else f"{url}/health")],
    )
    own = spec.engine != "endpoint"
    package = spec.engine.replace("llamacpp", "xllamacpp")
    version = ["-c", f"from importlib.metadata import version; print(version('{package}'))"]
    return Server(
        engine=spec.engine,
        model=model,
        served_name=name,
        url=url,
        processes=[process] if own else [],
        ports={"": 0} if own else {},
        gpus_per_node=gpus if own else 0,
        gpus={"aggregated": gpus} if gpus else {},
        metrics_urls=[f"{url}/metrics"],
        version_argv=["@python@" if spec.engine == "llamacpp" else "python3", *version]
        if spec.engine in _LAUNCH
        else [],
        context_tokens=flags["ctx-size"] // flags.get("parallel", 4) if "ctx-size" in flags else None,
        api_key_env=spec.api_key_env,
        headers=spec.headers,
        secrets=spec.secrets,
        boot_timeout_s=spec.boot_timeout,
        stall_timeout_s=spec.stall_timeout,
        # Flat, with scalar values. ROLE is aggregated, prefill or decode. A key is absent where unknown.
        #   engine, image, frontend, speculation ("none" or the method), draft_tokens, forced_acceptance, nodes
        #   ROLE.{workers,gpus,tp,pp,ep,dp,dp_attention,dcp,pcp}   (gpus: of one worker)
        #   ROLE.{image,command}, ROLE.args.FLAG, ROLE.env.NAME    (a list or mapping is JSON text)
        #   frontend.args.FLAG, frontend.env.NAME, services.NAME, setup, url
        description={"engine": spec.engine, "image": image, "frontend": "direct", "speculation": "none"}
        | {"aggregated.workers": 1, "aggregated.gpus": gpus}
        | {f"aggregated.args.{key}": value for key, value in flags.items()}
        | {f"aggregated.env.{key}": value for key, value in env.items()},
    )
