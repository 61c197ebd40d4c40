"""Where a server is, and a non-blocking connection to it."""

import contextlib
import errno
import os
import socket
import ssl
import time
from collections.abc import Iterable, Iterator
from ipaddress import ip_address
from itertools import chain
from urllib.parse import urlsplit

from tokensweep.benchmarks.client import stamps
from tokensweep.benchmarks.client.driver import Request
from tokensweep.benchmarks.client.forwarding import is_ssh_tunnel
from tokensweep.benchmarks.client.http import escaped, headers_of
from tokensweep.errors import Fault
from tokensweep.store.capture import Target

_SEND_BYTES = 128 << 10
_CONNECT_TIMEOUT_S = 20
_LEAST_LEAD_S, _MOST_LEAD_S = 0.2, 1.5
_MOST_DROPPED_SHARE = 0.01
_OWN_HEADERS = ("content-length", "transfer-encoding", "connection")
_QUICK_ACK = getattr(socket, "TCP_QUICKACK", None)


class Endpoint:
    """A target, resolved once to the address that answers, and what has been learnt of its connections."""

    def __init__(self, target: Target) -> None:
        self.target = target
        url = urlsplit(target.url)
        self.host = url.hostname or ""
        self.tls = ssl.create_default_context() if url.scheme == "https" else None
        self._origin = f"{url.scheme}://{url.netloc}"
        self._paths: dict[str, str] = {}
        headers = {
            "Host": url.netloc.encode("idna").decode(),
            "User-Agent": "tokensweep",
            "Content-Type": "application/json",
            "Accept": "text/event-stream, application/json",
        }
        given = headers | headers_of(target) | {"Accept-Encoding": "identity"}
        lines = {name.lower(): f"{name}: {value}\r\n" for name, value in given.items()}
        self._headers = "".join(line for name, line in lines.items() if name not in _OWN_HEADERS)
        self.reuses = (
            target.headers.get("Connection", target.headers.get("connection", "")).lower() != "close"
        )
        self.reused = self._dropped = 0
        began_s = time.monotonic()
        try:
            place = (self.host, url.port or (443 if self.tls else 80))
            with socket.create_connection(place, _CONNECT_TIMEOUT_S) as trial:
                self.family, self.address = trial.family, trial.getpeername()
                peer = self.address[0]
                self.is_local = peer == trial.getsockname()[0] or ip_address(peer).is_loopback
                self.connect_s = time.monotonic() - began_s
                if self.tls:
                    self.tls.wrap_socket(trial, server_hostname=self.host).close()
        except OSError as error:
            raise Fault(
                "server_unreachable", f"The server at {target.url} does not answer: {error}."
            ) from None
        # An open loop takes a connection this long before a request is due, which keeps that out of its TTFT.
        self.lead_s = min(max(_LEAST_LEAD_S, 3 * (time.monotonic() - began_s)), _MOST_LEAD_S)
        self.is_tunnel = self.is_local and is_ssh_tunnel(self.address[1])

    def note_dropped(self) -> None:
        """A kept connection was closed unanswered. If that is more than a rare race, it may hide failures."""
        self._dropped += 1
        self.reuses &= self._dropped <= _MOST_DROPPED_SHARE * self.reused

    def new_socket(self) -> socket.socket:
        sock = socket.socket(self.family)
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        stamps.enable(sock)
        return sock

    def head(self, request: Request) -> bytes:
        if (path := self._paths.get(request.path)) is None:
            whole = self.target.url_of(request.path)
            path = self._paths[request.path] = escaped(whole[len(self._origin) :])
        own = "".join(f"{name}: {value}\r\n" for name, value in (request.headers or {}).items())
        own += "" if self.reuses else "Connection: close\r\n"
        return f"POST {path} HTTP/1.1\r\n{self._headers}{own}Content-Length: {request.size}\r\n\r\n".encode()


class Connection:
    """TLS runs in memory, so that reads stay on the socket and keep the kernel's stamps."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self.sock = endpoint.new_socket()
        self.reused = False
        self.tls = None
        if endpoint.tls:
            self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
            self.tls = endpoint.tls.wrap_bio(self._incoming, self._outgoing, server_hostname=endpoint.host)

    def begin(self, request: Request, body: Iterable[bytes | memoryview]) -> None:
        self._pieces: Iterator[bytes | memoryview] = chain([self._endpoint.head(request)], body)
        self._drawn = False
        self.unsent = b""
        # Whether the server was asked to leave it open.
        self.kept = self._endpoint.reuses

    def may_be_kept(self) -> bool:
        return self.kept and self._drawn and not self.unsent

    def connect(self) -> bool:
        """Whether TCP is connected. Call it again when the socket is writable."""
        for _ in range(2):  # On loopback, the first call has done it all.
            code = self.sock.connect_ex(self._endpoint.address)
            if code in (0, errno.EISCONN):
                return True
            if code not in (errno.EINPROGRESS, errno.EALREADY):
                raise OSError(code, os.strerror(code))
        return False

    def start_over(self) -> None:
        self.sock.close()
        self.sock = self._endpoint.new_socket()

    def shake_hands(self) -> bool:
        """Whether TLS, if any, is set up. Call it again when the socket is readable."""
        if self.tls is None:
            return True
        with contextlib.suppress(BlockingIOError):
            if data := self.sock.recv(1 << 16):
                self._incoming.write(data)
            else:
                self._incoming.write_eof()
        try:
            self.tls.do_handshake()
        except ssl.SSLWantReadError:
            return False
        finally:
            self.sock.sendall(self._outgoing.read())  # A few KiB, into an empty buffer.
        return True

    def draw(self) -> None:
        """Makes the request's next slice ready to send."""
        if self.unsent:
            return
        pieces, size = [], 0
        for piece in self._pieces:
            if len(piece) > _SEND_BYTES:
                view = memoryview(piece)
                piece, self._pieces = view[:_SEND_BYTES], chain([view[_SEND_BYTES:]], self._pieces)
            pieces.append(piece)
            size += len(piece)
            if size >= _SEND_BYTES:
                break
        else:
            self._drawn = True
        self.unsent = b"".join(pieces)
        if self.tls and self.unsent:
            self.tls.write(self.unsent)
            self.unsent = self._outgoing.read()

    def send(self) -> bool:
        """Sends at most one slice. Whether the whole request has now left."""
        self.draw()
        with contextlib.suppress(BlockingIOError):
            self.unsent = self.unsent[self.sock.send(self.unsent) :]
        if self.unsent or not self._drawn:
            return False
        if self.reused and _QUICK_ACK:
            # As on a new one. A server with Nagle's rule would hold its first token for our delayed ACK.
            self.sock.setsockopt(socket.IPPROTO_TCP, _QUICK_ACK, 1)
        return True

    def decrypt(self, data: bytes) -> bytes:
        assert self.tls
        self._incoming.write(data)
        pieces = []
        with contextlib.suppress(ssl.SSLWantReadError, ssl.SSLZeroReturnError):
            while piece := self.tls.read(1 << 16):
                pieces.append(piece)
        return b"".join(pieces)
