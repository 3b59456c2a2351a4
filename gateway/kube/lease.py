"""Leader election on a Lease. Expiry is judged by local clocks alone, so skew does not matter."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

import structlog

from gateway.api.core import LEASE
from gateway.api.model import Json
from gateway.kube.client import TRANSIENT, ApiError, Client, describe

log = structlog.get_logger()


@dataclass
class Term:
    """The election's timing, with no I/O and time as an argument."""

    seconds: int
    _renewed: float | None = None
    _version: str = ""
    _version_seen: float = 0.0

    def is_vacant(self, lease: Json, now: float) -> bool:
        """Whether nobody holds the lease, or it has gone unrenewed for a whole term as we watched."""
        if lease["metadata"]["resourceVersion"] != self._version:
            self._version, self._version_seen = lease["metadata"]["resourceVersion"], now
        spec = lease.get("spec", {})
        expired = now - self._version_seen > spec.get("leaseDurationSeconds", self.seconds)
        return bool(expired or not spec.get("holderIdentity"))

    def renewed(self, sent_at: float) -> None:
        self._renewed = sent_at

    def end(self) -> None:
        self._renewed = None

    def remaining(self, now: float) -> float:
        """How long the holder may still write. The last third of the term is a safety margin."""
        return 0.0 if self._renewed is None else self._renewed + self.seconds * 2 / 3 - now


class Election:
    def __init__(self, client: Client, namespace: str, identity: str, seconds: int) -> None:
        self._client, self._namespace, self._identity = client, namespace, identity
        self._path = LEASE.path(namespace, "egress-controller")
        self._term = Term(seconds)
        self._lease: Json = {}
        self.reached_server = False

    def remaining(self) -> float:
        return self._term.remaining(time.monotonic())

    async def _write(self, holder: str) -> None:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = self._lease.get("spec", {})
        if holder and spec.get("holderIdentity") != holder:
            spec = {"acquireTime": now, "leaseTransitions": spec.get("leaseTransitions", -1) + 1}
        spec = spec | {"holderIdentity": holder, "renewTime": now, "leaseDurationSeconds": self._term.seconds}
        body = {"metadata": self._lease.get("metadata", {"name": "egress-controller"}), "spec": spec}
        method, path = ("PUT", self._path) if self._lease else ("POST", LEASE.path(self._namespace))
        sent_at = time.monotonic()
        self._lease = await self._client.write(method, path, body, deadline=self._term.seconds / 5)
        self._term.renewed(sent_at)

    async def _try(self) -> bool:
        """Take or renew the lease. False if another holds it."""
        try:
            self._lease = await self._client.get(self._path)
        except ApiError as error:
            if error.status != 404:
                raise
            self._lease = {}
        self.reached_server = True
        ours = self._lease.get("spec", {}).get("holderIdentity") == self._identity
        if self._lease and not ours and not self._term.is_vacant(self._lease, time.monotonic()):
            self._term.end()
            return False
        await self._write(self._identity)
        return True

    async def win(self) -> None:
        while True:
            try:
                async with asyncio.timeout(self._term.seconds / 3):
                    if await self._try():
                        return
            except TRANSIENT as error:
                log.warning("cannot take the lease", error=describe(error))
            await asyncio.sleep(0.5)

    async def hold(self) -> None:
        """Renew the lease. Returns once writing has to stop."""
        while (remaining := self.remaining()) > 0:
            try:
                async with asyncio.timeout(min(remaining, self._term.seconds / 3)):
                    await asyncio.sleep(self._term.seconds / 7)
                    await self._try()
            except TRANSIENT as error:
                log.warning("cannot renew the lease", error=describe(error))

    async def resign(self) -> None:
        """Let the next leader start at once."""
        if self.remaining() > 0:
            with suppress(*TRANSIENT):
                await self._write("")
        self._term.end()
