"""Host names and addresses in one canonical spelling, and the allow-list that matches them.

What is checked is what is sent: the exit gets the canonical spelling, never the client's own.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address
from typing import NamedTuple, Self

_NAME = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}")
# Resolvers read 2130706433, 0x7f.1 and 0177.1 as addresses.
_NUMERIC_LABEL = re.compile(r"[0-9]+|0x[0-9a-f]*")
_AUTHORITY = re.compile(r"(?:\[([0-9A-Fa-f.]*:[0-9A-Fa-f:.]*)\]|([^:\[\]]+))(?::([0-9]{1,5}))?")
_LONGEST_NAME = 253
_LONGEST_AUTHORITY = _LONGEST_NAME + len(".:65535")


class Endpoint(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def canonical_name(text: str) -> str | None:
    """`text` as a lower-case DNS name, or None if it is anything else, such as an address."""
    name = text.lower().removesuffix(".")
    if not text.isascii() or len(name) > _LONGEST_NAME or not _NAME.fullmatch(name):
        return None
    return None if _NUMERIC_LABEL.fullmatch(name.rpartition(".")[2]) else name


def parse_endpoint(authority: str, default_port: int | None = None) -> Endpoint:
    """Parse `name:port`, `1.2.3.4:port` or `[::1]:port`. Errors never quote the input."""
    if len(authority) > _LONGEST_AUTHORITY:
        raise ValueError("the host name is too long")
    return _parse_endpoint(authority, default_port)


@lru_cache(maxsize=1024)
def _parse_endpoint(authority: str, default_port: int | None) -> Endpoint:
    match = _AUTHORITY.fullmatch(authority)
    if not match:
        raise ValueError("expected host:port, with an IPv6 address in brackets")
    ipv6, host, digits = match.groups()
    if digits and not 0 < int(digits) < 65536:
        raise ValueError("the port must be from 1 to 65535")
    port = int(digits) if digits else default_port
    if port is None:
        raise ValueError("the port is missing")
    try:
        if ipv6:
            address = IPv6Address(ipv6)
            return Endpoint(str(address.ipv4_mapped or address), port)
        return Endpoint(canonical_name(host) or str(IPv4Address(host)), port)
    except ValueError:
        raise ValueError("the host is neither a DNS name nor an IP address") from None


_ANY_PORT = 0


@dataclass(frozen=True, slots=True)
class AllowedHosts:
    """`example.com`, `*.example.com` (any depth, not the apex) or an address, each with an optional port."""

    exact: frozenset[Endpoint]
    parents: frozenset[Endpoint]

    @classmethod
    def parse(cls, patterns: Iterable[str]) -> Self:
        exact: set[Endpoint] = set()
        parents: set[Endpoint] = set()
        for pattern in patterns:
            try:
                entry = parse_endpoint(pattern.removeprefix("*."), _ANY_PORT)
            except ValueError as error:
                raise ValueError(f"{pattern!r} is not a host pattern: {error}") from None
            if not pattern.startswith("*."):
                exact.add(entry)
            elif canonical_name(entry.host):
                parents.add(entry)
            else:
                raise ValueError(f"{pattern!r} is not a host pattern: a wildcard needs a DNS name")
        return cls(frozenset(exact), frozenset(parents))

    def permits(self, destination: Endpoint) -> bool:
        host, port = destination
        if (host, port) in self.exact or (host, _ANY_PORT) in self.exact:
            return True
        while host := host.partition(".")[2]:
            if (host, port) in self.parents or (host, _ANY_PORT) in self.parents:
                return True
        return False
