"""Checks a gateway's healthCheck.targets from this node. Any one passing is enough."""

import asyncio
import os
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from urllib.parse import urlsplit

import aiohttp

from agent.failover.health import Health
from agent.kernel.packets import checksum

_TIMEOUT = 2.0


async def _ping(host: str) -> None:
    loop = asyncio.get_running_loop()
    family, _, _, _, address = (await loop.getaddrinfo(host, 0, type=socket.SOCK_DGRAM))[0]
    protocol, request, reply = (
        (socket.IPPROTO_ICMP, 8, 0) if family == socket.AF_INET else (socket.IPPROTO_ICMPV6, 128, 129)
    )
    token = os.urandom(12)
    with socket.socket(family, socket.SOCK_RAW | socket.SOCK_NONBLOCK, protocol) as sock:
        sock.connect(address)
        sock.send(struct.pack("!BBH", request, 0, checksum(bytes([request, 0]) + token)) + token)
        while not ((answer := await loop.sock_recv(sock, 256)).endswith(token) and answer[-16] == reply):
            pass


async def probe(target: str) -> bool:
    with suppress(OSError, ValueError, aiohttp.ClientError):
        url = urlsplit(target)
        async with asyncio.timeout(_TIMEOUT):
            if url.scheme == "icmp":
                await _ping(url.hostname or "")
            elif url.scheme == "tcp":
                transport, _ = await asyncio.get_running_loop().create_connection(
                    asyncio.Protocol, url.hostname or "", url.port or 0
                )
                transport.close()
            else:
                # A new connection each time, since an old one proves little about the way out.
                async with aiohttp.request("GET", target, allow_redirects=False) as response:
                    return response.status < 500
            return True
    return False


async def keep_checking(targets: list[str], health: Health, on_news: Callable[[], None]) -> None:
    async def attempt(target: str, started: float) -> None:
        if await probe(target) and started > health.passed_at:
            health.passed(started, monotonic())
            on_news()

    async with asyncio.TaskGroup() as attempts:
        while True:
            now = monotonic()
            if now >= health.next_probe:
                was_failing = health.failing
                health.start_probe(now)
                for target in targets:
                    attempts.create_task(attempt(target, now))
                if health.failing != was_failing:
                    on_news()
            await asyncio.sleep(health.next_probe - now)
