"""Whether a port on this machine is really the near end of an SSH tunnel."""

import contextlib

import psutil


def is_ssh_tunnel(port: int) -> bool:
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.name() == "ssh" and any(
                one.status == psutil.CONN_LISTEN and one.laddr.port == port
                for one in process.net_connections("tcp")
            ):
                return True
    return False
