"""One JSON line for each connection, written so that a stalled reader cannot stall the relay."""

import os
import select
import threading
import time
from collections import deque
from functools import lru_cache
from json.encoder import encode_basestring_ascii as quoted

from agent.relay.hosts import Endpoint

_MOST_WAITING_LINES = 16384
_BATCH_SECONDS = 0.05


class Record:
    """What is known of a connection, or of its requests to one host through one exit."""

    __slots__ = ("client", "destination", "detail", "exit", "pod", "policy", "protocol", "result", "started")

    def __init__(self, client: str, started: float) -> None:
        self.client = client
        self.started = started
        self.pod = self.policy = self.exit = self.protocol = self.result = self.detail = ""
        self.destination: Endpoint | None = None


def audit_line(record: Record, bytes_up: int, bytes_down: int, seconds: float, wall_time: float) -> str:
    # json.dumps of the same takes four times as long, for each connection.
    host, port = record.destination or ("", 0)
    return (
        f'{{"time":"{_utc_second(int(wall_time))}.{int(wall_time % 1 * 1000):03}Z",'
        f'"pod":{quoted(record.pod)},"policy":{quoted(record.policy)},"client":{quoted(record.client)},'
        f'"protocol":"{record.protocol}","host":{quoted(host)},"port":{port},"exit":{quoted(record.exit)},'
        f'"result":"{record.result}","detail":{quoted(record.detail)},'
        f'"bytes_up":{bytes_up},"bytes_down":{bytes_down},"duration_ms":{int(seconds * 1000)}}}\n'
    )


@lru_cache(maxsize=1)
def _utc_second(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))


class AuditLog:
    """Writes from a thread of its own. Lines that cannot be kept or written are counted in `dropped`."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._lines: deque[str] = deque()
        self._overflowed = 0
        self._unwritten = 0
        self._has_lines = threading.Event()
        self._closing = False
        self._writer = threading.Thread(target=self._keep_writing, name="relay-audit", daemon=True)

    @property
    def dropped(self) -> int:
        return self._overflowed + self._unwritten

    def start(self) -> None:
        self._writer.start()

    def add(self, line: str) -> None:
        if len(self._lines) >= _MOST_WAITING_LINES:
            self._overflowed += 1
            return
        self._lines.append(line)
        if not self._has_lines.is_set():
            self._has_lines.set()

    def close(self) -> None:
        self._closing = True
        self._has_lines.set()
        self._writer.join(timeout=2)

    def _keep_writing(self) -> None:
        while self._lines or not self._closing:
            self._has_lines.wait()
            time.sleep(_BATCH_SECONDS)
            self._has_lines.clear()
            while self._lines:
                self._write(self._take_batch())

    def _take_batch(self) -> bytes:
        """Whole lines that a pipe takes in one piece, so that other writers cannot split one."""
        batch = self._lines.popleft()
        while self._lines and len(batch) + len(self._lines[0]) <= select.PIPE_BUF:
            batch += self._lines.popleft()
        return batch.encode()

    def _write(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self._fd, data) :]
            except BlockingIOError:
                time.sleep(_BATCH_SECONDS)
            except OSError:
                self._unwritten += data.count(b"\n")
                return
