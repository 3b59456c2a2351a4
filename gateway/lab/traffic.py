"""Clients for the partner's servers."""

import socket
import threading
import time
from contextlib import suppress
from typing import Self

from gateway.lab.hosts import Host
from gateway.lab.partner import ADDRESSES, ECHO_PORTS, TICKER_PORT

PARTNER, OTHER_PARTNER, PARTNER6 = ADDRESSES


def dial(
    host: Host, to: str = PARTNER, port: int = ECHO_PORTS[0], protocol: str = "tcp", timeout: float = 3
) -> socket.socket:
    sock = host.socket(to, socket.SOCK_STREAM if protocol == "tcp" else socket.SOCK_DGRAM)
    sock.settimeout(timeout)
    try:
        sock.connect((to, port))
    except OSError:
        sock.close()
        raise
    return sock


def greeting(sock: socket.socket) -> str:
    if sock.type == socket.SOCK_DGRAM:
        sock.send(b"?")
    return sock.recv(2048).partition(b"\n")[0].decode()


def seen_as(
    host: Host, to: str = PARTNER, port: int = ECHO_PORTS[0], protocol: str = "tcp", timeout: float = 3
) -> str:
    """The address that the far end saw; or "refused" if it failed at once, or "silence"."""
    try:
        with dial(host, to, port, protocol, timeout) as sock:
            return greeting(sock)
    except TimeoutError:
        return "silence"
    except OSError:
        return "refused"


class Download:
    """Reads the partner's ticker in the background, and notes the longest silence."""

    def __init__(self, host: Host, to: str = PARTNER) -> None:
        self._socket = dial(host, to, TICKER_PORT, timeout=30)
        self.seen_as = greeting(self._socket)
        self.longest_gap = 0.0
        self.error: OSError | None = None
        self._last = time.monotonic()
        self._thread = threading.Thread(target=self._read, daemon=True)
        self._thread.start()

    def _read(self) -> None:
        try:
            while self._socket.recv(65536):
                now = time.monotonic()
                self.longest_gap, self._last = max(self.longest_gap, now - self._last), now
        except OSError as error:
            self.error = error

    def is_flowing(self, seconds: float = 5) -> bool:
        """Whether more data arrives within this time."""
        asked = time.monotonic() + 0.02
        while self._last < asked and self._thread.is_alive() and time.monotonic() < asked + seconds:
            time.sleep(0.005)
        return self._last >= asked

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._thread.is_alive():
            self._socket.shutdown(socket.SHUT_RD)
        self._socket.close()


class Outage:
    """Sends a datagram every millisecond, and notes the longest wait for an answer.

    TCP would add its own retransmission timer, 200 ms at least, to any loss.
    """

    def __init__(self, host: Host, to: str = PARTNER) -> None:
        self._socket = dial(host, to, protocol="udp")
        self.sources = {greeting(self._socket)}
        self.longest_gap = 0.0
        self.sent = self.answered = 0
        self._last = time.monotonic()
        self._running = True
        self._socket.setblocking(False)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def _run(self) -> None:
        while self._running:
            with suppress(OSError):
                self._socket.send(b"?")
                self.sent += 1
            self._collect()

    def _collect(self) -> None:
        with suppress(OSError):
            while True:
                self.sources.add(self._socket.recv(256).partition(b"\n")[0].decode())
                now = time.monotonic()
                self.longest_gap, self._last = max(self.longest_gap, now - self._last), now
                self.answered += 1
        time.sleep(0.001)

    def is_answered(self) -> bool:
        return time.monotonic() - self._last < 0.01

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._running = False
        self._thread.join()
        self.longest_gap = max(self.longest_gap, time.monotonic() - self._last)
        # For the answers that are still on their way.
        deadline = time.monotonic() + 0.2
        while self.answered < self.sent and time.monotonic() < deadline:
            self._collect()
        self._socket.close()
