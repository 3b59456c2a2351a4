"""Resolves exits' names in threads, so that a slow name server delays only those who need its answer."""

import socket
import threading
from collections.abc import Callable
from math import inf

from agent.relay.hosts import canonical_name
from agent.relay.loop import Expired, Loop, Task
from agent.relay.reasons import Failure, Reason

# A name's addresses, or OSError. It may block.
Lookup = Callable[[str], list[str]]

_FRESH_SECONDS = 30.0
_RETRY_SECONDS = 1.0
_STALE_SECONDS = 600.0  # by then an address may be somebody else's, and we would send it the password


def system_lookup(name: str) -> list[str]:
    return [str(found[4][0]) for found in socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)]


class HostAddresses:
    """The addresses of one host, with the one that last worked first. Old ones serve while DNS is down."""

    def __init__(self, loop: Loop, host: str, lookup: Lookup) -> None:
        self._loop = loop
        self._host = host
        self._lookup = lookup
        self._is_name = canonical_name(host) is not None
        self.known = [] if self._is_name else [host]
        self._error = ""
        self._looking = False
        self._looked_up = self._answered = -inf
        self._waiting: set[Task] = set()

    async def get(self, deadline: float) -> list[str]:
        if self._is_name:
            if self._loop.now - self._answered > _STALE_SECONDS:
                self.known = []
            self._refresh(_FRESH_SECONDS if self.known and not self._error else _RETRY_SECONDS)
        if self.known:
            return self.known
        task = self._loop.current
        self._waiting.add(task)
        try:
            while self._looking:
                await self._loop.pause(deadline)
        except Expired:
            raise Failure(Reason.DNS, f"cannot be resolved: no answer for {self._host}") from None
        finally:
            self._waiting.remove(task)
        if not self.known:
            raise Failure(Reason.DNS, f"cannot be resolved: {self._host}: {self._error}")
        return self.known

    def failed(self, address: str) -> None:
        """Try it last from now on, and see whether the host has moved."""
        if self._is_name:
            self.known = sorted(self.known, key=address.__eq__)
            self._refresh(_RETRY_SECONDS)

    def _refresh(self, age: float) -> None:
        if not self._looking and self._loop.now - self._looked_up >= age:
            # A daemon, and not an executor's thread, so that a hung lookup cannot delay the exit.
            threading.Thread(target=self._look_up, name="relay-dns", daemon=True).start()
            self._looking = True

    def _look_up(self) -> None:
        addresses, problem = [], ""
        try:
            addresses = self._lookup(self._host)
        except OSError as error:
            problem = error.strerror or "lookup failed"
        finally:
            self._loop.call_from_any_thread(lambda: self._store(addresses, problem))

    def _store(self, addresses: list[str], problem: str) -> None:
        if addresses:
            self._answered = self._loop.now
            still_valid = [address for address in self.known if address in addresses]
            self.known = list(dict.fromkeys(still_valid[:1] + addresses))
        self._error = "" if addresses else problem or "no addresses"
        self._looking = False
        self._looked_up = self._loop.now
        for task in self._waiting:
            self._loop.wake(task)
