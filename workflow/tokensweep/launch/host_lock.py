"""Who is using this machine. An abstract socket is one for all users and folders, and ends with its process.

Each user of the machine binds its own name and then looks for the others', so two cannot miss each other.
"""

import contextlib
import errno
import os
import random
import re
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path

HOLDER = "tokensweep-holder:"
_WHOLE = "tokensweep-host"
_NAME_BYTES = 106
_WAIT_AGAIN_S = 120


def signed(purpose: str) -> str:
    return f"{os.environ.get('USER', os.getuid())} on {socket.gethostname()}, {purpose}"


def _bind(held: contextlib.ExitStack, name: bytes) -> bool:
    try:
        held.enter_context(socket.socket(socket.AF_UNIX)).bind(b"\0" + name)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    return True


def take(held: contextlib.ExitStack, who: str, *, whole: bool) -> str | None:
    """Until `held` closes. Returns who has the machine instead. Unless one wants it `whole`, they share."""
    if sys.platform != "linux":
        return None
    own = f"{HOLDER}{who}".encode(errors="replace")[:_NAME_BYTES]
    with contextlib.ExitStack() as trial:
        bound = all(_bind(trial, name) for name in [_WHOLE.encode()] * whole + [own])
        listed = re.findall(rb" @(tokensweep-.*)", Path("/proc/net/unix").read_bytes())
        others = [name for name in listed if name.startswith(HOLDER.encode()) and not (bound and name == own)]
        if not bound or (others if whole else _WHOLE.encode() in listed):
            return others[0].decode(errors="replace").removeprefix(HOLDER) if others else "another sweep"
        held.enter_context(trial.pop_all())
    return None


def wait_for(host: str, attempt: Callable[[], str | None]) -> None:
    """Until `attempt` names no other holder."""
    said_s = -float("inf")
    while holder := attempt():
        if time.monotonic() > said_s + _WAIT_AGAIN_S:
            said_s = time.monotonic()
            sys.stderr.write(f"Waiting for {host}, held by {holder}\n")
            sys.stderr.flush()
        time.sleep(random.uniform(0.3, 0.7))
