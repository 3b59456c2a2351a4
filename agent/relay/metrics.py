"""Counters that the relay's thread updates, as plain numbers: prometheus_client's take a lock each time.

Clients choose hosts, and policies and exits come and go, so every table is bounded.
"""

from bisect import bisect_left
from collections.abc import Callable
from typing import Generic, TypeVar

CONNECT_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0)
MOST_HOSTS = 200
MOST_SERIES = 2000
OTHER = "(other)"  # no host, policy or exit can have this name

Labels = tuple[str, ...]
Value = TypeVar("Value")


class Count:
    __slots__ = ("value",)

    def __init__(self) -> None:
        self.value = 0


class Traffic:
    __slots__ = ("bytes_down", "bytes_up", "connections")

    def __init__(self) -> None:
        self.connections = self.bytes_up = self.bytes_down = 0


class Histogram:
    __slots__ = ("counts", "total")

    def __init__(self) -> None:
        self.counts = [0] * (len(CONNECT_BUCKETS) + 1)
        self.total = 0.0


class Table(Generic[Value]):
    """Values by label. Once it is full, new labels share the series OTHER."""

    def __init__(self, new_value: Callable[[], Value], capacity: int = MOST_SERIES) -> None:
        self._new_value = new_value
        self._capacity = capacity
        self._values: dict[Labels, Value] = {}
        self._used: set[Labels] = set()

    def at(self, labels: Labels) -> Value:
        if labels not in self._values:
            if len(self._values) >= self._capacity:
                labels = (OTHER,) * len(labels)
            self._values.setdefault(labels, self._new_value())
        self._used.add(labels)
        return self._values[labels]

    def make_room(self) -> None:
        """If it is full, drop the series that have not changed since the last call."""
        if len(self._values) >= self._capacity:
            self._values = {labels: value for labels, value in self._values.items() if labels in self._used}
        self._used = set()

    def snapshot(self) -> dict[Labels, Value]:
        """Safe from any thread."""
        return self._values.copy()


class Metrics:
    def __init__(self) -> None:
        self.results = Table(Count)  # policy, exit, result
        self.by_exit = Table(Traffic)  # policy, exit
        self.by_host = Table(Traffic, MOST_HOSTS)
        self.connect_seconds = Table(Histogram)  # policy, exit
        self.failed_attempts = Table(Count)  # exit, reason
        self.checks = Table(Count)  # exit, result

    def count_result(self, policy: str, exit: str, result: str) -> None:
        self.results.at((policy, exit, result)).value += 1

    def count_traffic(self, policy: str, exit: str, host: str, up: int, down: int, *, ended: bool) -> None:
        for traffic in self.by_exit.at((policy, exit)), self.by_host.at((host,)):
            traffic.connections += ended
            traffic.bytes_up += up
            traffic.bytes_down += down

    def count_connect(self, policy: str, exit: str, seconds: float) -> None:
        histogram = self.connect_seconds.at((policy, exit))
        histogram.counts[bisect_left(CONNECT_BUCKETS, seconds)] += 1
        histogram.total += seconds

    def count_failed_attempt(self, exit: str, reason: str) -> None:
        self.failed_attempts.at((exit, reason)).value += 1

    def count_check(self, exit: str, result: str) -> None:
        self.checks.at((exit, result)).value += 1

    def make_room(self) -> None:
        for table in vars(self).values():
            table.make_room()
