"""`tokensweep up`."""

import os
import signal
from argparse import ArgumentParser, Namespace
from pathlib import Path
from urllib.parse import urlsplit

from msgspec.structs import replace

from tokensweep.errors import InputError
from tokensweep.pipeline.plan.one_server import server_of
from tokensweep.pipeline.plan.recipe import BASE
from tokensweep.pipeline.plan.schedule import PlannedJob, misfits
from tokensweep.pipeline.plan.sites import check_runnable_from_here, load_site
from tokensweep.pipeline.serve.manual import keep_up
from tokensweep.servers.access import new_keys
from tokensweep.source import source
from tokensweep.store.plan import Plan, Server
from tokensweep.store.typed import frozen

_KEY = "TOKENSWEEP_UP_API_KEY"


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help="one recipe's file")
    parser.add_argument("--site", metavar="NAME", default="local", help="in config/sites/ (default: local)")
    parser.add_argument("--variant", metavar="NAME", default=BASE, help="in place of the recipe's own server")


def _with_known_key(server: Server) -> tuple[Server, str | None]:
    """A boot would make a key that only its own client knows. Also returns what to tell of the key."""
    name = server.api_key_env
    # The user's key to OpenAI is not meant for this server, unless the recipe hands it over.
    if os.environ.get(name) and (name != "OPENAI_API_KEY" or name in server.secrets):
        return server, f"that in ${name}"
    if key := new_keys(own := replace(server, api_key_env=_KEY)).get(_KEY):
        os.environ[_KEY] = key
        return own, key
    return server, None


def run(arguments: Namespace) -> int:
    check_runnable_from_here(arguments.site, site := load_site(arguments.site))
    server, key = _with_known_key(server_of(arguments.recipe, arguments.variant, site))
    if not server.processes:
        raise InputError(f"{arguments.recipe}: server: is an endpoint, already running at {server.url}.")
    plan = Plan(site_name=Path(arguments.site).stem, stored_site=frozen(site), source=source())
    plan.servers[server.fingerprint] = server
    if problems := misfits(plan, [PlannedJob(arguments.recipe, server, [], 0)]):
        raise InputError(problems[0].replace("`plan` and `doctor`", "`up`"))

    def announce(url: str) -> None:
        lines = [f"Serving {server.served_name} at {url}/v1"]
        if key:
            lines.append(f"API key: {key}")
        elif urlsplit(url).hostname != "127.0.0.1":
            lines.append("tokensweep gave it no API key, so the cluster's other users may reach it.")
        if site.ssh:
            lines.append("That is an SSH tunnel, which delays tokens. To measure, run a sweep.")
        print(*lines, "Press Ctrl-C to stop it.", sep="\n", flush=True)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    keep_up(plan, announce)
    return 0
