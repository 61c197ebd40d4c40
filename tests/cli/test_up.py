"""`tokensweep up`, on each kind of site."""

import json
import re
import signal
import subprocess
import sys

import pytest

from tests.sweeps import BIN, MODEL, REVISION, simulated, wait_for
from tokensweep.servers.engines.llamacpp import ENGINE
from tokensweep.store.plan import Model

ASK = """
import json, sys, urllib.request
url, model, key = sys.argv[1:]
body = json.dumps({"model": model, "prompt": "Hello", "max_tokens": 3, "ignore_eos": True}).encode()
headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
print(direct.open(urllib.request.Request(f"{url}/completions", body, headers)).read().decode())
"""


class Up:
    def __init__(self, sweep, *arguments):
        self.sweep = sweep
        with sweep.log.open("w") as log:
            argv = [*sweep.prefix, BIN / "tokensweep", "up", *arguments]
            self.process = subprocess.Popen(argv, cwd=sweep.folder, env=sweep.env, stdout=log, stderr=log)
        wait_for(lambda: "Ctrl-C" in sweep.log.read_text() or self.process.poll() is not None, 300)
        self.said = sweep.log.read_text()
        assert self.process.poll() is None, self.said
        self.url = re.search(r"Serving \S+ at (\S+)", self.said)[1]

    def ask(self, key=""):
        """From where the user is."""
        argv = [*self.sweep.prefix, sys.executable, "-c", ASK, self.url, MODEL, key]
        done = subprocess.run(argv, capture_output=True, text=True, check=False)
        return done.stderr if done.returncode else json.loads(done.stdout)["usage"]["completion_tokens"]

    def end(self, how):
        self.process.send_signal(how)
        assert self.process.wait(120) == (0 if how == signal.SIGINT else -how), self.sweep.log.read_text()
        self.sweep.assert_no_strays()
        assert not list(self.sweep.folder.glob("results/.up-*"))


def test_here_until_kill_9(sweep):
    up = Up(sweep, sweep.recipe())
    assert up.ask() == 3
    up.end(signal.SIGKILL)


def test_a_failed_boot_keeps_its_log(sweep):
    server = {"engine": "command", "command": ["sh", "-c", "echo 'ValueError: no'; exit 1", "{{ port }}"]}
    said = sweep.command("up", sweep.recipe(server=server), expect=1)
    assert "First error: ValueError: no" in said
    assert (sweep.folder / re.search(r"Log: (\S+)", said)[1]).exists()
    endpoint = sweep.recipe(server={"engine": "endpoint", "url": "http://127.0.0.1:9"})
    assert "already running" in sweep.command("up", endpoint, expect=2)


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_under_slurm(slurm_sweep, cluster, how):
    up = Up(slurm_sweep, slurm_sweep.recipe(server=simulated() | {"gpus": 2}), "--site", "h100")
    assert (up.ask(), len(cluster.queue())) == (3, 1)
    up.end(how)
    assert not cluster.queue()


@pytest.mark.slow
def test_the_real_model_on_a_host_with_a_key_of_its_own(ssh_sweep, hosts, store):
    ENGINE.weights(Model(id=MODEL, revision=REVISION, precision="q8_0", tokenizer=MODEL), store)
    ssh_sweep.site("boxes", **hosts.site(["box2"]))
    ssh_sweep.env["OPENAI_API_KEY"] = "the-users-own-for-openai"
    model = {"id": MODEL, "revision": REVISION, "precision": "q8_0"}
    recipe = ssh_sweep.recipe(model=model, server={"engine": "llamacpp", "args": {"ctx-size": 512}})
    for how in (signal.SIGINT, signal.SIGKILL):
        up = Up(ssh_sweep, recipe, "--site", "boxes")
        assert "401" in up.ask("the-users-own-for-openai")
        assert up.ask(re.search(r"API key: (\S+)", up.said)[1]) == 3
        up.end(how)
        hosts.assert_nothing_left()


@pytest.mark.slow
def test_a_point_measured_through_the_ssh_tunnel_is_invalid(ssh_sweep, hosts):
    up = Up(ssh_sweep, ssh_sweep.recipe(), "--site", "boxes")
    flags = ["--tokenizer=none", "--isl=16", "--osl=4", "--concurrency=1", "--requests=9", "--out=bench"]
    assert "is an SSH tunnel" in ssh_sweep.command("bench", f"--url={up.url}", *flags, expect=1)
    assert json.loads((ssh_sweep.folder / "bench/point.json").read_text())["reasons"] == ["ssh_tunnel"]
    up.end(signal.SIGINT)
    hosts.assert_nothing_left()
