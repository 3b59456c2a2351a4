"""The data path: bytes from one stream to another, spliced through a pipe once they come in bulk.

A flow reads only when its last bytes have been taken, so it holds one read or one pipeful at most.
"""

import contextlib
import errno
import fcntl
import os
import select
import socket
from math import inf

from agent.relay.framing import Body
from agent.relay.loop import Expired
from agent.relay.stream import READ_SIZE, Stream

_PIPE_BYTES = 512 * 1024
MOST_PIPES = 32
_MOVES_PER_TURN = range(8)
_LINGER_SECONDS = 10.0
_BATCH_AFTER_BYTES = 8 << 20
_BATCH_BYTES = 384 * 1024
_BATCH_SECONDS = 0.004

_UNTIL_CLOSE = Body()

Pipe = tuple[int, int]


class Pipes:
    """A flow keeps a pipe only while its sink is full, so an idle tunnel has none."""

    def __init__(self) -> None:
        self._spare: list[Pipe] = []
        self._count = 0

    def borrow(self) -> Pipe | None:
        """None if all are in use; the flow then does without."""
        if self._spare:
            return self._spare.pop()
        if self._count >= MOST_PIPES:
            return None
        try:
            pipe = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        except OSError:
            return None
        with contextlib.suppress(OSError):  # over the user's quota, a smaller pipe still works
            fcntl.fcntl(pipe[0], fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self._count += 1
        return pipe

    def give_back(self, pipe: Pipe) -> None:
        self._spare.append(pipe)

    def discard(self, pipe: Pipe) -> None:
        self._count -= 1
        os.close(pipe[0])
        os.close(pipe[1])

    def close(self) -> None:
        while self._spare:
            self.discard(self._spare.pop())


class Tally:
    """Bytes that went one way, and how many of them the metrics have seen."""

    __slots__ = ("bytes", "reported")

    def __init__(self) -> None:
        self.bytes = self.reported = 0

    def take_unreported(self) -> int:
        count, self.reported = self.bytes - self.reported, self.bytes
        return count


class Flow:
    """One direction of a tunnel, or one HTTP body."""

    __slots__ = (
        "_batch_deadline",
        "_body",
        "_bulk",
        "_ended",
        "_held",
        "_pipe",
        "_pipes",
        "_streak",
        "_tally",
        "cut",
        "done",
        "sink",
        "source",
    )

    def __init__(
        self, source: Stream, sink: Stream, tally: Tally, pipes: Pipes, body: Body = _UNTIL_CLOSE
    ) -> None:
        self.source = source
        self.sink = sink
        self.done = False
        self.cut = False  # done, but not all of it arrived
        self._body = body
        self._tally = tally
        self._pipes = pipes
        self._pipe: Pipe | None = None
        self._held = 0
        self._bulk = False
        self._ended = False
        self._streak = 0  # bytes spliced since the last lull
        self._batch_deadline = inf

    def pump(self) -> bool:
        """Move what can be moved, and return whether it stopped only to be fair. Raises Malformed."""
        if self.done:
            return False
        source, sink, body = self.source, self.sink, self._body
        for _ in _MOVES_PER_TURN:
            if (sink.backlog and not sink.flush()) or (self._pipe and not self._empty(self._pipe)):
                return False
            if sink.error or self._ended or body.complete:
                self.done = True
                self.cut |= bool(sink.error)
                return False
            if not (sink.writable and (source.readable or source.unread)):
                return False
            if not (self._bulk and self._splice()):
                self._copy()
        return True

    def moderate(self) -> float:
        """Have a long, fast stream wake us for batches, as a NIC would. Returns when to call this again.

        Wake-ups, not bytes, are what splicing costs. A batch that does not fill ends the streak, so a
        stream is held up for a few milliseconds at most once in _BATCH_AFTER_BYTES.
        """
        if self._streak < _BATCH_AFTER_BYTES:
            return inf
        source = self.source
        if self._batch_deadline == inf:
            source.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, _BATCH_BYTES)
            self._batch_deadline = source.loop.now + _BATCH_SECONDS
        elif source.loop.now >= self._batch_deadline:
            # This raises an event if anything is waiting.
            source.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
            self._streak, self._batch_deadline = 0, inf
        return self._batch_deadline

    def release(self) -> None:
        if self._pipe:
            self._pipes.discard(self._pipe)  # its bytes must never reach another connection
            self._pipe = None

    def _copy(self) -> None:
        source, sink, body = self.source, self.sink, self._body
        data = source.read()
        if data:
            self._bulk = len(data) == READ_SIZE and source.can_splice and sink.can_splice
            count = body.take(data)
            source.unread = data[count:]
            self._tally.bytes += count
            sink.write(data[:count])
        elif data is not None:
            self._ended = True
            # EPIPE is a reset that came after the end of the data.
            self.cut = not body.ends_at_close or source.error not in (0, errno.EPIPE)
            if not self.cut:
                sink.end()

    def _splice(self) -> bool:
        """Fill a pipe from the source. False if this move is for `_copy` to make."""
        source, wanted = self.source, min(self._body.opaque, _PIPE_BYTES)
        # splice() stops for good at TCP urgent data.
        if not wanted or source.unread or source.events & select.EPOLLPRI:
            return False
        pipe = self._pipes.borrow()
        if pipe is None:
            return self._pass_without_pipe(min(wanted, 2 * READ_SIZE))
        count = 0
        try:
            count = os.splice(source.fd, pipe[1], wanted, flags=os.SPLICE_F_NONBLOCK)
        except BlockingIOError:
            source.readable = False
        except OSError as error:
            source.fail(error)
        if not count:
            self._pipes.give_back(pipe)
            return not source.readable
        self._pipe, self._held = pipe, count
        self._streak += count
        if self._batch_deadline != inf:
            self._batch_deadline = source.loop.now + _BATCH_SECONDS
        self._body.skip(count)
        self._tally.bytes += count
        return True

    def _pass_without_pipe(self, wanted: int) -> bool:
        """Pipes run out when many sinks are full, which is just when `_copy` would hold a buffer for each."""
        count = self.source.pass_to(self.sink, wanted)
        self._body.skip(count)
        self._tally.bytes += count
        return count > 0 or not (self.source.readable and self.sink.writable)

    def _empty(self, pipe: Pipe) -> bool:
        sink = self.sink
        while self._held:
            if not sink.writable:
                return False
            try:
                self._held -= os.splice(pipe[0], sink.fd, self._held, flags=os.SPLICE_F_NONBLOCK)
            except BlockingIOError:
                sink.write_blocked()
            except OSError as error:
                sink.fail(error)
                self.release()
                return True
        self._pipes.give_back(pipe)
        self._pipe = None
        return True


async def run_tunnel(up: Flow, down: Flow) -> Stream | None:
    """Carry both directions to their ends. If one side broke instead, reset the other and return it."""
    client, upstream = up.source, down.source
    loop = client.loop
    try:
        while True:
            if up.pump() | down.pump():
                await loop.give_way()
            elif up.done and down.done and not (up.cut or down.cut):
                return None
            elif client.broken or upstream.broken:
                last = up if client.broken else down
                await deliver_then_reset(last)
                return last.source
            else:
                await loop.pause(min(up.moderate(), down.moderate()))
    finally:
        up.release()
        down.release()


async def deliver_then_reset(flow: Flow) -> None:
    """A server's last words often explain its reset, and our own reset would discard them."""
    sink, loop = flow.sink, flow.sink.loop
    flow.source.readable = True
    waiting, deadline = -1, inf
    with contextlib.suppress(Expired):
        while not sink.broken:
            if flow.pump():
                await loop.give_way()
                continue
            undelivered = sink.undelivered()
            if flow.done and not undelivered:
                break
            if undelivered != waiting:
                waiting, deadline = undelivered, loop.now + _LINGER_SECONDS
            await loop.pause(min(deadline, loop.now + 0.02))  # no event says that a send queue is empty
    sink.reset()
