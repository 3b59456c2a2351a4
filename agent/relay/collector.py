"""A relay's metrics for Prometheus: `registry.register(RelayCollector(relay))`."""

from collections.abc import Iterator
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from agent.relay.metrics import CONNECT_BUCKETS, Count, Histogram, Table, Traffic
from agent.relay.server import Relay

_PREFIX = "egress_relay_"


class RelayCollector(Collector):
    def __init__(self, relay: Relay) -> None:
        self._relay = relay

    def collect(self) -> Iterator[Metric]:
        relay, metrics = self._relay, self._relay.metrics
        yield _counts("connections", "Connections that have ended.", "policy exit result", metrics.results)
        yield _counts("failed_attempts", "Failures on one exit.", "exit reason", metrics.failed_attempts)
        yield _counts("checks", "Active checks.", "exit result", metrics.checks)
        yield _bytes("bytes", "policy exit", metrics.by_exit)
        yield _bytes("host_bytes", "host", metrics.by_host)
        yield _host_connections(metrics.by_host)
        yield _connect_seconds(metrics.connect_seconds)
        yield self._health()
        yield GaugeMetricFamily(
            _PREFIX + "open_connections", "Clients connected now.", relay.open_connections
        )
        yield CounterMetricFamily(_PREFIX + "audit_dropped", "Audit lines lost.", relay.dropped_audit_lines)

    def _health(self) -> Metric:
        family = GaugeMetricFamily(
            _PREFIX + "exit_up", "0 while an exit is held to be down.", labels=["exit", "mark", "reason"]
        )
        for report in self._relay.health():
            family.add_metric(
                [report.exit, str(report.mark), report.reason or ""], report.healthy is not False
            )
        return family


def _counts(name: str, description: str, label_names: str, table: Table[Count]) -> Metric:
    family = CounterMetricFamily(_PREFIX + name, description, labels=label_names.split())
    for labels, count in table.snapshot().items():
        family.add_metric([str(label) for label in labels], count.value)
    return family


def _bytes(name: str, label_names: str, table: Table[Traffic]) -> Metric:
    family = CounterMetricFamily(_PREFIX + name, "Bytes relayed.", labels=[*label_names.split(), "direction"])
    for labels, traffic in table.snapshot().items():
        family.add_metric([*labels, "up"], traffic.bytes_up)
        family.add_metric([*labels, "down"], traffic.bytes_down)
    return family


def _host_connections(table: Table[Traffic]) -> Metric:
    family = CounterMetricFamily(
        _PREFIX + "host_connections", "Served connections that ended.", labels=["host"]
    )
    for labels, traffic in table.snapshot().items():
        family.add_metric(labels, traffic.connections)
    return family


def _connect_seconds(table: Table[Histogram]) -> Metric:
    family = HistogramMetricFamily(
        _PREFIX + "connect_seconds", "Time to get through an exit, with failover.", labels=["policy", "exit"]
    )
    bounds = [*map(str, CONNECT_BUCKETS), "+Inf"]
    for labels, histogram in table.snapshot().items():
        family.add_metric(
            labels, list(zip(bounds, accumulate(histogram.counts), strict=True)), histogram.total
        )
    return family
