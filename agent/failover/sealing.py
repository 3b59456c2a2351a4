"""Authenticates datagrams and refuses replays. No I/O, and no need for clocks that agree.

Each process has a random session number and counts its messages. A receiver takes a new session only
from a message that echoes its current challenge, which no recording can hold.
"""

import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import blake2s
from hmac import compare_digest

_HEADER = struct.Struct("!B8sQ8s8s?")
_FORMAT = 1
TAG_SIZE = 16


def _nonce() -> bytes:
    return os.urandom(8)


def tag(key: bytes, context: bytes, data: bytes) -> bytes:
    """`context` names the kind of message and its two ends, so that it is of no use anywhere else."""
    return blake2s(context + data, key=key, digest_size=TAG_SIZE).digest()


def untagged(keys: Sequence[bytes], context: bytes, data: bytes) -> bytes | None:
    content = data[:-TAG_SIZE]
    for key in keys:
        if compare_digest(tag(key, context, content), data[-TAG_SIZE:]):
            return content
    return None


@dataclass(slots=True)
class _Channel:
    challenge: bytes = field(default_factory=_nonce)
    # The peer's latest challenge.
    echo: bytes = bytes(8)
    session: bytes = b""
    count: int = 0


class Sealer:
    def __init__(self, own: bytes) -> None:
        # The first signs. The others are accepted while a new key spreads.
        self.keys: Sequence[bytes] = ()
        self._own, self._session, self._count = own, _nonce(), 0
        self._channels: dict[bytes, _Channel] = {}

    def _channel(self, peer: bytes) -> _Channel:
        return self._channels.get(peer) or self._channels.setdefault(peer, _Channel())

    def keep_only(self, peers: set[bytes]) -> None:
        self._channels = {peer: channel for peer, channel in self._channels.items() if peer in peers}

    def seal(self, peer: bytes, payload: bytes, challenging: bool = False) -> bytes:
        channel = self._channel(peer)
        self._count += 1
        data = (
            _HEADER.pack(_FORMAT, self._session, self._count, channel.challenge, channel.echo, challenging)
            + payload
        )
        return data + tag(self.keys[0], b"beat" + self._own + peer, data)

    def open(self, peer: bytes, datagram: bytes) -> tuple[bytes | None, bytes | None, bool]:
        """The payload if it can be believed; a challenge to send back; whether the peer challenges us."""
        data = untagged(self.keys, b"beat" + peer + self._own, datagram)
        if data is None or len(data) < _HEADER.size or data[0] != _FORMAT:
            return None, None, False
        _, session, count, challenge, echo, challenging = _HEADER.unpack_from(data)
        channel = self._channel(peer)
        if session == channel.session:
            if count <= channel.count:
                return None, None, False
        elif echo == channel.challenge:
            channel.session, channel.challenge = session, _nonce()
        else:
            channel.echo = challenge
            return None, self.seal(peer, b"", challenging=True), False
        channel.count, channel.echo = count, challenge
        return data[_HEADER.size :] or None, None, challenging
