"""Non-blocking TCP streams, plain and TLS.

They raise no OSError. A failed stream reads as ended, discards what is written, and keeps the first
errno in `error`, since bytes that arrived before a reset must still be delivered.
"""

import contextlib
import errno
import fcntl
import select
import socket
import ssl
import struct
import termios
from collections.abc import Callable

from agent.relay.http1 import Malformed, head_length
from agent.relay.loop import Loop, Watched

READ_SIZE = 32 * 1024
_TLS_SLICE = 8 * 1024  # a MemoryBIO keeps the room of the most that it ever held

# After any of these a short read no longer proves that nothing is left, and no new edge will come.
_READ_TO_THE_END = select.EPOLLRDHUP | select.EPOLLHUP | select.EPOLLERR | select.EPOLLPRI
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class HeadTooLarge(Malformed):
    pass


def tune(sock: socket.SocketType) -> None:
    """Add no delay of our own, and notice a peer that vanished. Accepted sockets inherit this."""
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 15)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)


class Stream(Watched):
    __slots__ = ("backlog", "error", "sock", "unread")
    can_splice = True

    def __init__(self, loop: Loop, sock: socket.SocketType) -> None:
        Watched.__init__(self, loop, sock.fileno())
        self.sock = sock
        self.unread = b""  # read from the socket but not yet used; `read` returns it first
        self.backlog = b""  # written but not yet taken by the socket
        self.error = 0

    @property
    def broken(self) -> bool:
        return bool(self.error or self.events & select.EPOLLERR)

    def read(self) -> bytes | None:
        """The next bytes, b"" at the end, or None if there are none yet."""
        if self.unread:
            data, self.unread = self.unread, b""
            return data
        return self._receive() if self.readable else None

    def write(self, data: bytes) -> None:
        self.backlog += data
        self.flush()

    def flush(self) -> bool:
        """Send what the socket will take, and return whether that was everything."""
        while self.backlog and self.writable:
            try:
                self.backlog = self.backlog[self.sock.send(self.backlog, socket.MSG_NOSIGNAL) :]
            except BlockingIOError:
                self.write_blocked()
            except OSError as error:
                self.fail(error)
        return not self.backlog

    def pass_to(self, sink: "Stream", most: int) -> int:
        """Copy only as much as `sink` takes, leaving the rest in the socket. Both must be plain TCP."""
        end = self
        try:
            data = self.sock.recv(most, socket.MSG_PEEK)
            end = sink
            count = sink.sock.send(data, socket.MSG_NOSIGNAL)
            end = self
            return len(self.sock.recv(count, socket.MSG_TRUNC))
        except BlockingIOError:
            if end is sink:
                sink.write_blocked()
            else:
                self.readable = False
        except OSError as error:
            end.fail(error)
        return 0

    def end(self) -> None:
        """Half-close. The backlog must be empty."""
        try:  # noqa: SIM105 - once for each connection, and `suppress` costs as much as the call
            self.sock.shutdown(socket.SHUT_WR)
        except OSError:
            pass  # already reset, which the next read reports

    def fail(self, error: OSError) -> None:
        self.error = self.error or error.errno or errno.EIO
        self.backlog = b""
        self.readable = True

    def undelivered(self) -> int:
        """How many written bytes the peer has not acknowledged."""
        queued: int = struct.unpack("i", fcntl.ioctl(self.fd, termios.TIOCOUTQ, bytes(4)))[0]
        return queued + len(self.backlog)

    def close(self) -> None:
        if self.fd >= 0:
            self.unwatch()  # closing is not enough while a forked child shares the socket
            self.fd = -1
            self.sock.close()

    def reset(self) -> None:
        """Close so that the peer cannot mistake it for the end of the data."""
        if self.fd >= 0:
            self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            self.close()

    async def read_head(
        self,
        may_start: Callable[[bytes], bool],
        limit: int,
        deadline: float,
        hold: Callable[[int], None] | None = None,
    ) -> bytes:
        """An HTTP head, or b"" if the stream ends before one does. What follows it stays unread.

        `hold` is told the size of an unfinished head, and may raise.
        """
        buffer = b""
        while True:
            data = self.read()
            if data is None:
                if self.backlog:
                    self.flush()
                await self.loop.pause(deadline)
                continue
            if not data:
                return b""
            searched = len(buffer)
            buffer += data
            length = head_length(buffer, searched)
            if length > limit or (not length and len(buffer) >= limit):
                raise HeadTooLarge(f"the HTTP head is longer than {limit} bytes")
            if length:
                self.unread = buffer[length:]
                return buffer[:length]
            if not may_start(buffer):
                raise Malformed("not HTTP")
            if hold:
                hold(len(buffer))

    def _receive(self) -> bytes | None:
        try:
            data = self.sock.recv(READ_SIZE)
        except BlockingIOError:
            self.readable = False
            return None
        except OSError as error:
            self.fail(error)
            return b""
        if 0 < len(data) < READ_SIZE and not self.events & _READ_TO_THE_END:
            self.readable = False
        return data


class TlsStream(Stream):
    """TLS through memory buffers, because an SSLSocket cannot half-close."""

    __slots__ = ("_ended", "_ending", "_incoming", "_outgoing", "_tls")
    can_splice = False

    def __init__(self, loop: Loop, sock: socket.SocketType, context: ssl.SSLContext, host: str) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host)
        self._ended = self._ending = False
        super().__init__(loop, sock)

    async def handshake(self, deadline: float) -> None:
        """Raises ssl.SSLError or Expired."""
        while True:
            try:
                self._tls.do_handshake()
                return
            except ssl.SSLWantReadError:
                pass
            finally:
                self._send_records()
            while (records := super()._receive()) is None:
                await self.loop.pause(deadline)
                self.flush()
            if records:
                self._incoming.write(records)
            else:
                self._incoming.write_eof()

    def write(self, data: bytes) -> None:
        try:
            for start in range(0, len(data), _TLS_SLICE):
                self._tls.write(data[start : start + _TLS_SLICE])
                self.backlog += self._outgoing.read()
        except ssl.SSLError:
            self.fail(OSError(errno.EPIPE, "TLS is closed"))
        self._send_records()

    def flush(self) -> bool:
        flushed = super().flush()
        if flushed and self._ending:
            self._ending = False
            super().end()
        return flushed

    def end(self) -> None:
        # This would fail on application data that is still to be read, but `_receive` leaves none.
        with contextlib.suppress(ssl.SSLError):
            self._tls.unwrap()
        self._ending = True
        self._send_records()

    def _send_records(self) -> None:
        super().write(self._outgoing.read())

    def _receive(self) -> bytes | None:
        plaintext = b""
        while not plaintext and not self._ended:
            records = super()._receive()
            plaintext = self._decrypt(records or b"")
            if records is None:
                break
            self._ended |= not records  # many proxies close with no close_notify
        if self._outgoing.pending:
            self._send_records()
        self.readable |= self._ended
        return plaintext or (b"" if self._ended else None)

    def _decrypt(self, records: bytes) -> bytes:
        pieces = []
        try:
            for start in range(0, len(records) or 1, _TLS_SLICE):
                self._incoming.write(records[start : start + _TLS_SLICE])
                with contextlib.suppress(ssl.SSLWantReadError):
                    while piece := self._tls.read(READ_SIZE):
                        pieces.append(piece)
                    self._ended = True
        except ssl.SSLZeroReturnError:
            self._ended = True
        except ssl.SSLError:
            self._ended = True
            self.fail(OSError(errno.EPROTO, "TLS failed"))
        return b"".join(pieces)
