"""The load loop: one process, many streams.

A read has only the stamp of its last packet, so a first token must be read before the second arrives.
Streams that await theirs have a poll set of their own, which is served between small batches of other work.
The rest need only their last stamp: a sample of them is read chunk by chunk, for the gaps, and the others
collect chunks under a low-water mark.
"""

import gc
import heapq
import math
import random
import select
import socket
import time
from collections import deque
from collections.abc import Iterable
from selectors import EVENT_READ, EVENT_WRITE, BaseSelector, DefaultSelector

from tokensweep.benchmarks.client import stamps
from tokensweep.benchmarks.client.connection import Connection, Endpoint
from tokensweep.benchmarks.client.driver import Driver, Request
from tokensweep.benchmarks.client.http import quoted
from tokensweep.benchmarks.client.limits import CLIENT_ERRORS, allow_connections, client_fault
from tokensweep.benchmarks.client.low_water import LowWater
from tokensweep.benchmarks.client.pool import Pool
from tokensweep.benchmarks.client.refusals import REFUSALS, Refused, other_apis, requests_failed
from tokensweep.benchmarks.client.stream import Stream
from tokensweep.benchmarks.client.table import Health, RequestRow, TableWriter
from tokensweep.errors import Fault

TIMED_STREAMS = 64
_READ_BYTES = 1 << 16
_BATCH_S = 0.0005
_LONGEST_WAIT_S = 0.01
_NAP_S, _NAP_FROM_STREAMS = 0.001, 128
_TICK_S = 0.1
_REDIAL_S = 0.005
# A stream that has not woken the loop for this long is read anyway: it may have ended below its mark.
_UNREAD_S = 1.0
_DECODE_AT, _DECODE_BY = 48, 128
_MOST_SPARE = 64
# A kept connection that closes later than this after a request did not cross it on the way.
_CROSSING_S = 1.0
_MOST_FAILURES_IN_A_ROW = 1000
# How nearly every read ends: with its JSON, its event and its HTTP chunk. Testing that first saves 3%.
_CHUNK_END, _SMALL_BYTES = b"}\n\n\r\n", 4096


def _may_end(data: bytes) -> bool:
    return not 8 < len(data) <= _SMALL_BYTES or b"[DONE]" in data[-32:] or data.endswith(b"0\r\n\r\n")


def run_load(
    endpoint: Endpoint,
    driver: Driver,
    table: TableWriter,
    *,
    stall_timeout_s: float,
    streams: int = 1,
    timed_streams: int = TIMED_STREAMS,
) -> Health:
    """Sends what `driver` gives, and writes a row for each. `streams` is how many it expects at once.

    Raises `Fault` where the server falls silent or fails request after request, or the client cannot go on.
    """
    pool = Pool(endpoint, min(allow_connections(streams), _MOST_SPARE))
    gc.freeze()  # A full collection of the caller's objects would stall the loop for tens of milliseconds.
    try:
        # The kernel stamps packets only while some socket wants that, and takes a moment to begin.
        with DefaultSelector() as first, DefaultSelector() as rest, socket.socket() as keeper:
            stamps.enable(keeper)
            time.sleep(0.002)
            return _Loop(endpoint, driver, table, first, rest, stall_timeout_s, timed_streams, pool).run()
    finally:
        gc.unfreeze()


class _Loop:
    def __init__(
        self,
        endpoint: Endpoint,
        driver: Driver,
        table: TableWriter,
        first: DefaultSelector,
        rest: DefaultSelector,
        stall_timeout_s: float,
        timed_streams: int,
        pool: Pool,
    ) -> None:
        self.endpoint, self.driver, self.table = endpoint, driver, table
        self.first, self.rest = first, rest
        self.stall_timeout_s, self.timed_streams = stall_timeout_s, timed_streams
        self.active: dict[Stream, None] = {}
        self.held: list[tuple[float, int, Stream]] = []
        self.dialing: list[tuple[float, int, Stream]] = []
        self.undecoded: deque[Stream] = deque()
        self.ended: deque[Stream] = deque()
        self.pool = pool
        self.sample = random.Random(0)
        self.clock = stamps.ClockWatch()
        self.peak = self.replies = self.stamped = self.failures_in_a_row = 0
        self.measured = False
        self.low_water = LowWater(self.active, self.sample)
        self.longest_stall_s = 0.0
        # When each poll set was last looked at, and when any stream last gained a token.
        self.first_seen_s = self.rest_seen_s = self.progress_s = time.time()

    def run(self) -> Health:
        began_s, began_cpu_s, tick_s = time.monotonic(), time.thread_time(), 0.0
        try:
            while (now_s := time.time()) < self.driver.cancel_s:
                if not self.active and self.driver.next_s() == math.inf:
                    break
                if abs(now_s - tick_s) >= _TICK_S:
                    tick_s = now_s
                    self.tick(now_s)
                self.serve_first()
                if not (self.serve_rest() | self.turn_over() or self.decode_batch(self.undecoded)):
                    self.wait()
            for stream in list(self.active):
                self.read(stream, 0.0)
        finally:
            for stream in list(self.active):
                self.record(stream)
            self.pool.close()
            self.clock.look()
            health = Health(
                measured=self.measured,
                wall_s=time.monotonic() - began_s,
                cpu_s=time.thread_time() - began_cpu_s,
                longest_stall_s=self.longest_stall_s,
                clock_step_s=self.clock.step_s,
                kernel_stamp_share=self.stamped / self.replies if self.replies else None,
                ssh_tunnel=self.endpoint.is_tunnel,
            )
            self.table.add_health(health)
        return health

    def wait(self) -> None:
        due_s = min(self.driver.next_s(), self.held[0][0] if self.held else math.inf)
        if self.stamped and len(self.active) >= _NAP_FROM_STREAMS and due_s - time.time() > 2 * _NAP_S:
            time.sleep(_NAP_S)  # The stamps keep, and waking for each packet costs more than reading it.
        timeout_s = min(max(0.0, due_s - time.time()), _LONGEST_WAIT_S)
        began_s = time.time()
        # Unlike epoll, select does not round its timeout up to a millisecond.
        select.select([self.first, self.rest], [], [], timeout_s)
        watched_s = min(timeout_s, time.time() - began_s)
        self.first_seen_s += watched_s
        self.rest_seen_s += watched_s

    def serve_first(self) -> None:
        """Reading comes before decoding, which takes several times as long."""
        fresh: deque[Stream] = deque()
        while True:
            seen_s, self.first_seen_s = self.first_seen_s, time.time()
            self.longest_stall_s = max(self.longest_stall_s, self.first_seen_s - seen_s)
            for key, _ in self.first.select(0):
                if self.receive(key.data, time.time() - seen_s):
                    fresh.append(key.data)
            while self.held and self.held[0][0] <= time.time():
                self.advance(heapq.heappop(self.held)[2])
            if not (self.decode_batch(fresh) and fresh):
                return

    def breathe(self) -> None:
        if time.time() - self.first_seen_s > _BATCH_S:
            self.serve_first()

    def serve_rest(self) -> bool:
        seen_s, self.rest_seen_s = self.rest_seen_s, time.time()
        ready = self.rest.select(0)
        for key, events in ready:
            stream: Stream = key.data
            if (now_s := time.time()) - self.first_seen_s > _BATCH_S:
                self.serve_first()
            if stream.deferred:
                if data := self.receive(stream, now_s - seen_s):
                    if (waiting := len(stream.reads)) >= _DECODE_BY or (
                        not (data.endswith(_CHUNK_END) and len(data) <= _SMALL_BYTES) and _may_end(data)
                    ):
                        self.decode(stream)
                    elif waiting == _DECODE_AT:
                        self.undecoded.append(stream)
            elif events & EVENT_WRITE or stream.sent_s is None:
                self.advance(stream)
            else:
                self.read(stream, now_s - seen_s)
        return bool(ready)

    def turn_over(self) -> bool:
        """Records requests that have ended and starts those that are due, for one batch's time."""
        began_s = now_s = time.time()
        worked = False
        while 0 <= now_s - began_s < _BATCH_S:
            if self.driver.next_s() <= now_s and (request := self.driver.take(now_s)):
                self.open(request)
            elif self.ended:
                self.finish(self.ended.popleft())
            elif self.dialing and self.dialing[0][0] <= now_s:
                self.redial(heapq.heappop(self.dialing)[2])
            else:
                break
            worked, now_s = True, time.time()
        return worked

    def decode_batch(self, streams: deque[Stream]) -> bool:
        worked, began_s = bool(streams), time.time()
        while streams and 0 <= time.time() - began_s < _BATCH_S:
            self.decode(streams.popleft())
        return worked

    def open(self, request: Request) -> None:
        now_s = time.time()
        if not self.active:
            self.progress_s = max(now_s, request.due_s)
        try:
            stream = Stream(request, self.pool.take(now_s), now_s)
        except OSError as error:
            raise client_fault(error, len(self.active)) from None
        self.active[stream] = None
        self.peak = max(self.peak, len(self.active))
        self.measured |= not request.warmup
        self.dial(stream)

    def dial(self, stream: Stream) -> None:
        self.advance(stream)
        if not stream.connected:
            now_s = time.time()
            patience_s = _REDIAL_S + 4 * self.endpoint.connect_s + (now_s - stream.opened_s) / 8
            heapq.heappush(self.dialing, (now_s + patience_s * self.sample.uniform(1, 2), id(stream), stream))

    def redial(self, stream: Stream) -> None:
        """A full listen queue drops the attempt, which the kernel would repeat only after 1, 3 and 7 s."""
        if not stream.connected:
            self.advance(stream)
        if stream.connected or stream.reply.ended:
            return
        self.watch(stream, None)
        try:
            stream.connection.start_over()
        except OSError as error:
            raise client_fault(error, len(self.active)) from None
        self.dial(stream)

    def advance(self, stream: Stream) -> None:
        """The next step of connecting and sending."""
        connection, request = stream.connection, stream.request
        if stream.reply.ended:
            return
        try:
            if stream.ready_s is None:
                stream.connected = stream.connected or connection.connect()
                if not (stream.connected and connection.shake_hands()):
                    self.watch(stream, self.rest, EVENT_READ if stream.connected else EVENT_WRITE)
                    return
                stream.ready_s = time.time()
            if stream.sent_s is None:
                connection.draw()
                if (now_s := time.time()) < request.due_s:
                    self.watch(stream, None)
                    heapq.heappush(self.held, (request.due_s, id(stream), stream))
                    return
                stream.sent_s = stream.heard_s = now_s
            if connection.send():
                self.watch(stream, self.first)
            else:
                self.watch(stream, self.rest, EVENT_WRITE)
        except OSError as error:
            if error.errno in CLIENT_ERRORS:
                raise client_fault(error, len(self.active)) from None
            if stream.sent_s:  # A server that refuses a body half way has usually said why.
                self.read(stream, 0.0)
            if stream.connection is connection:
                self.lose(stream, error)

    def watch(self, stream: Stream, watcher: BaseSelector | None, events: int = EVENT_READ) -> None:
        if stream.watcher:
            stream.watcher.unregister(stream.connection.sock)
        if watcher:
            watcher.register(stream.connection.sock, events, stream)
        stream.watcher = watcher

    def receive(self, stream: Stream, behind_s: float) -> bytes:
        """Keeps the bytes and the stamp."""
        try:
            data, ancillary, _, _ = stream.connection.sock.recvmsg(_READ_BYTES, stamps.SPACE)
        except BlockingIOError:
            return b""
        except OSError as error:
            self.lose(stream, error)
            return b""
        if not data:
            self.lose(stream, None)
            return b""
        stream.kernel_stamped = bool(ancillary)
        stream.reads.append((data, stamps.seconds(ancillary) if ancillary else time.time(), behind_s))
        return data

    def read(self, stream: Stream, behind_s: float) -> None:
        if stream.sent_s and not stream.reply.ended:
            self.receive(stream, behind_s)
            self.decode(stream)

    def lose(self, stream: Stream, error: OSError | None) -> None:
        self.decode(stream)
        if stream.reply.ended:
            return
        stream.heard_s = now_s = time.time()
        if stream.spare_body and now_s - (stream.sent_s or now_s) < _CROSSING_S + 2 * self.endpoint.connect_s:
            self.resend(stream, stream.spare_body)
            return
        if error:
            code = "connection_lost" if stream.sent_s else "connection_failed"
            stream.reply.fail(code, f"the connection to the server failed: {error}")
        else:
            stream.reply.close()
        self.retire(stream)

    def resend(self, stream: Stream, body: Iterable[bytes | memoryview]) -> None:
        self.endpoint.note_dropped()
        self.watch(stream, None)
        stream.connection.sock.close()
        stream.resent = True
        try:
            stream.put_on(Connection(self.endpoint), body)
        except OSError as error:
            raise client_fault(error, len(self.active)) from None
        self.dial(stream)

    def decode(self, stream: Stream) -> None:
        reply = stream.reply
        if reply.ended or not stream.reads:
            return
        before = reply.chunks
        try:
            stream.decode()
        except OSError as error:
            reply.fail("connection_lost", f"the server's TLS stream is broken: {error}")
        stream.looked_s = stream.heard_s
        if reply.chunks > before:
            self.progress_s = max(self.progress_s, stream.heard_s)
        if not before and (reply.chunks or reply.last_s):
            self.replies += 1
            self.stamped += stream.kernel_stamped
        enough = stream.request.cancel_after_tokens
        if enough and not reply.ended and reply.chunks * self.low_water.tokens_per_chunk >= enough:
            reply.ended = reply.cancelled = True
        if reply.ended:
            self.retire(stream)
        elif reply.chunks and not before:
            # By lot, and not first come: the first of a wave see more of the others' prefill.
            reply.timed = not stream.kernel_stamped or self.sample.random() * self.peak < self.timed_streams
            connection, stream.opening = stream.connection, (reply.size, reply.chunks)
            # Decoding can wait only where the reply's end shows in the bytes as they come, or by a close.
            shows = not connection.kept or (reply.http.chunked and not connection.tls)
            stream.deferred = shows and not enough and (reply.timed or not self.low_water.suits(stream))
            self.watch(stream, self.rest)
        elif not (reply.timed or stream.deferred):
            self.low_water.mark(stream)

    def retire(self, stream: Stream) -> None:
        self.watch(stream, None)
        self.ended.append(stream)

    def record(self, stream: Stream) -> RequestRow:
        row, reply = stream.row(), stream.reply
        if reply.error:
            row.message = quoted(reply.message, self.endpoint.target)
            if reply.error in REFUSALS:
                row.message += other_apis(stream.request.path, self.endpoint.target.dialect)
        self.table.add(row, reply.gaps_s if reply.timed and row.status == "completed" else ())
        del self.active[stream]
        self.low_water.ended(stream, row)
        self.pool.give(stream.connection, reply.http, time.time(), completed=row.status == "completed")
        return row

    def finish(self, stream: Stream) -> None:
        row = self.record(stream)
        if row.error in REFUSALS and self.endpoint.target.untried and not self.replies:
            raise Refused("requests_failed", f"The first request failed: {(row.message or '').rstrip('.')}.")
        self.failures_in_a_row = self.failures_in_a_row + 1 if row.error else 0
        if not row.error:
            self.progress_s = max(self.progress_s, row.end_s)
        elif self.failures_in_a_row >= max(_MOST_FAILURES_IN_A_ROW, 2 * self.peak):
            count = self.failures_in_a_row
            raise requests_failed(f"{count} requests in a row failed; the last", row.message)
        self.driver.finished(stream.request, row)

    def tick(self, now_s: float) -> None:
        self.clock.look()
        self.table.flush()
        self.pool.trim(now_s)
        silent = now_s - self.progress_s > self.stall_timeout_s
        for stream in [s for s in self.active if silent or now_s - s.looked_s > _UNREAD_S]:
            if stream.reply.chunks:
                stream.looked_s, size = now_s, stream.reply.size
                self.read(stream, 0.0)
                if stream.reply.ended and 0 < stream.reply.size - size < stream.low_water:
                    self.low_water.distrust()
                self.breathe()
        self.serve_first()
        if self.active and not self.ended and now_s - self.progress_s > self.stall_timeout_s:
            self.give_up()

    def give_up(self) -> None:
        """A few last stragglers are failed requests. Any more, and the capture did not complete."""
        problem, stuck = f"sent no token for {self.stall_timeout_s:g} s", list(self.active)
        for stream in stuck:
            stream.reply.fail("timeout", f"the server {problem}")
            self.watch(stream, None)
            self.finish(stream)
        if 2 * len(stuck) > self.peak or self.driver.next_s() < math.inf:
            raise Fault("server_silent", f"The server {problem}, with {len(stuck)} requests waiting.")
