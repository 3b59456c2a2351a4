"""Authenticated frames over TCP. Each is bound to its connection and its place, so none can be replayed."""

import os
import socket
import struct
from collections.abc import Sequence

from agent.failover import sealing

TIMEOUT = 10.0
MAX_FRAME = 1 << 20
_LENGTH = struct.Struct("!I")


class Stream:
    def __init__(self, sock: socket.socket, keys: Sequence[bytes], dialled: bool) -> None:
        self._socket, self._keys = sock, keys
        sock.settimeout(TIMEOUT)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        ours = os.urandom(16)
        sock.sendall(ours)
        theirs = self._read(16)
        self._outward = b"copy" + bytes([dialled]) + ours + theirs
        self._inward = b"copy" + bytes([not dialled]) + theirs + ours
        self._sent = self._received = 0

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            chunk = self._socket.recv(size - len(data))
            if not chunk:
                raise ConnectionError("closed by the peer")
            data += chunk
        return data

    def send(self, frame: bytes) -> None:
        self._sent += 1
        frame += sealing.tag(self._keys[0], self._outward + self._sent.to_bytes(8), frame)
        self._socket.sendall(_LENGTH.pack(len(frame)) + frame)

    def receive(self) -> bytes:
        (size,) = _LENGTH.unpack(self._read(_LENGTH.size))
        if size > MAX_FRAME:
            raise ConnectionError("frame too large")
        self._received += 1
        frame = sealing.untagged(self._keys, self._inward + self._received.to_bytes(8), self._read(size))
        if frame is None:
            raise ConnectionError("wrong key")
        return frame
