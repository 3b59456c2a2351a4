"""The leader's work: watch the cluster, decide, and write what differs."""

import asyncio
import base64
import secrets
import time
from collections import Counter as Tally
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator
from datetime import UTC, datetime
from typing import Any

import structlog
from prometheus_client import Counter, Gauge, Histogram

from gateway.api import core
from gateway.api.exits import EgressExit
from gateway.api.gateway import AddressSpec, EgressAddress, EgressGateway
from gateway.api.model import API_VERSION, Json, Kind, Resource
from gateway.api.network import KEY_SECRET, NETWORK_NAME, EgressNetwork, EgressNode
from gateway.api.policy import ClusterEgressPolicy, EgressPolicy
from gateway.controller import network, placement, status
from gateway.controller.allocation import allocate
from gateway.controller.cluster import Cluster, Durations
from gateway.controller.pools import check_pools
from gateway.kube.cache import Cache, Caches, Source, Waker, source_of
from gateway.kube.client import TRANSIENT, ApiError, Client, describe
from gateway.kube.process import first_of

log = structlog.get_logger()
WRITES = Counter("egress_controller_writes_total", "Writes to the API server.", ["kind", "result"])
DECIDING = Histogram("egress_controller_decision_seconds", "Time to decide one pass.", ["loop"])
POLICIES = Gauge("egress_policies", "Policies, by the reason of their Ready condition.", ["reason"])
POOL = Gauge("egress_pool_addresses", "Addresses of each gateway's pool.", ["gateway", "state"])

_PUBLISHERS = (
    Source(
        Kind("ServiceCIDR", "servicecidrs", "networking.k8s.io/v1"),
        network.service_cidr_ranges,
        optional=True,
    ),
    Source(Kind("IPPool", "ippools", "crd.projectcalico.org/v1"), network.calico_ranges, optional=True),
    Source(
        core.CONFIG_MAP, network.kubeadm_ranges, "kube-system", "metadata.name=kubeadm-config", optional=True
    ),
    Source(
        Kind("EndpointSlice", "endpointslices", "discovery.k8s.io/v1"),
        network.endpoint_ranges,
        "default",
        "metadata.name=kubernetes",
    ),
)
# Some decisions wait for time to pass.
_IDLE_PASS = 2.0
# Status is gathered for this long, which also leaves the API server to the grants.
_STATUS_DELAY = 0.05
_PARALLEL_WRITES = 16
Write = Callable[[], Awaitable[object]]


class Controller:
    def __init__(self, client: Client, namespace: str) -> None:
        self._client, self._namespace = client, namespace
        self._caches, self._grants_due, self._status_due = Caches(), Waker(), Waker()
        add, both = self._caches.add, (self._grants_due, self._status_due)
        self._resources: dict[Kind, Cache[Any]] = {
            resource.KIND: add(source_of(resource), *both)
            for resource in (
                EgressNetwork,
                EgressGateway,
                EgressPolicy,
                ClusterEgressPolicy,
                EgressExit,
                EgressAddress,
                EgressNode,
            )
        }
        self._nodes = add(Source(core.NODE, core.parse_node), *both)
        self._namespaces = add(Source(core.NAMESPACE, core.parse_labels), *both)
        self._pods = add(Source(core.POD, core.parse_pod), self._status_due)
        self._published = [add(source, *both) for source in _PUBLISHERS]
        self._key = add(Source(core.SECRET, bool, namespace, f"metadata.name={KEY_SECRET}"), self._grants_due)
        self._steady, self._unowned, self._agentless = Durations(), Durations(), Durations()
        self._behind = Durations()
        self._long_behind: set[Hashable] = set()
        self._last_index = 0

    async def run(self, watch_seconds: int) -> None:
        await first_of(
            self._caches.run(self._client, watch_seconds),
            self._repeat("grants", self._grants, self._grants_due, 0),
            self._repeat("status", self._statuses, self._status_due, _STATUS_DELAY),
        )

    async def _repeat(
        self, name: str, decide: Callable[[], Iterable[Write]], due: Waker, delay: float
    ) -> None:
        await self._caches.synced()
        while True:
            await due.next(_IDLE_PASS)
            await asyncio.sleep(delay)
            with DECIDING.labels(name).time():
                writes = list(decide())
            await self._write_all(writes)

    async def _write_all(self, writes: list[Write]) -> None:
        """A write that fails stops no other. The next pass decides it afresh."""
        queue = iter(writes)

        async def work() -> None:
            for write in queue:
                try:
                    await write()
                except TRANSIENT as error:
                    # A conflict means that the cache is behind, and its catching up starts a pass.
                    if not (isinstance(error, ApiError) and error.status == 409):
                        log.warning("write failed", error=describe(error))

        await asyncio.gather(*(work() for _ in writes[:_PARALLEL_WRITES]))

    def _snapshot(self) -> Cluster | None:
        items = {kind: cache.items for kind, cache in self._resources.items()}
        if NETWORK_NAME not in items[EgressNetwork.KIND]:
            return None
        return Cluster(
            network=items[EgressNetwork.KIND][NETWORK_NAME],
            gateways=items[EgressGateway.KIND],
            policies=items[EgressPolicy.KIND] | items[ClusterEgressPolicy.KIND],
            records=items[EgressAddress.KIND],
            reports={name: report.status for name, report in items[EgressNode.KIND].items()},
            exits=items[EgressExit.KIND],
            nodes=self._nodes.items,
            pods=self._pods.items,
            namespaces=self._namespaces.items,
            published=tuple(ranges for cache in self._published for ranges in cache.items.values()),
        )

    def _grants(self) -> Iterator[Write]:
        if not self._key.items:
            key = base64.b64encode(secrets.token_hex(32).encode()).decode()
            secret = {"metadata": {"name": KEY_SECRET}, "data": {"key": key}}
            yield self._creation(self._key, secret, self._namespace)
        cluster = self._snapshot()
        if cluster is None:
            yield self._creation(
                self._resources[EgressNetwork.KIND], {"metadata": {"name": NETWORK_NAME}, "spec": {}}
            )
            return
        allocation = allocate(cluster, check_pools(cluster), self._last_index)
        self._last_index = allocation.last_index
        steady = self._steady.lasting(
            placement.healthy_nodes(cluster), time.monotonic(), placement.STEADY_SECONDS
        )
        specs = placement.place(cluster, allocation.specs, steady)
        for name, spec in specs.items():
            if name not in cluster.records or cluster.records[name].spec != spec:
                yield self._grant(name, spec, cluster.records.get(name))
        for name in cluster.records.keys() - specs.keys():
            yield self._deletion(cluster.records[name])
        for name in cluster.reports.keys() - cluster.nodes.keys():
            yield self._deletion(self._resources[EgressNode.KIND].items[name])

    def _statuses(self) -> Iterator[Write]:
        cluster, now = self._snapshot(), time.monotonic()
        if cluster is None:
            return
        pools = check_pools(cluster)
        unowned = cluster.records.keys() - status.owners(cluster).keys()
        agentless = cluster.nodes.keys() - cluster.reports.keys()
        allocation = allocate(cluster, pools)
        judge = status.Judge(cluster, _timestamp())
        for update in (
            *judge.network_and_policies(
                allocation,
                self._agentless.lasting(agentless, now, status.AGENTLESS_SECONDS) | self._long_behind,
            ),
            *judge.addresses(self._unowned.lasting(unowned, now, status.UNOWNED_SECONDS)),
            *judge.gateways(pools),
            *judge.exits(allocation),
        ):
            yield self._status_write(update)
        self._long_behind = self._behind.lasting(judge.behind, now, status.BEHIND_SECONDS)
        _export(cluster)

    async def _send(self, cache: Cache[Any], method: str, path: str, body: Json) -> None:
        kind = cache.source.kind
        if method != "DELETE":
            body = {"apiVersion": kind.api_version, "kind": kind.name} | body
        try:
            answer = await self._client.write(method, path, body)
        except TRANSIENT:
            WRITES.labels(kind.name, "failed").inc()
            raise
        WRITES.labels(kind.name, "done").inc()
        if method != "DELETE":
            cache.wrote(answer)

    def _creation(self, cache: Cache[Any], body: Json, namespace: str = "") -> Write:
        return lambda: self._send(cache, "POST", cache.source.kind.path(namespace), body)

    def _grant(self, name: str, spec: AddressSpec, record: EgressAddress | None) -> Write:
        cache = self._resources[EgressAddress.KIND]
        log.info("recording address", **spec.to_json())
        if record is None:
            return self._creation(cache, {"metadata": {"name": name}, "spec": spec.to_json()})
        # A patch, so that labels and annotations stay.
        patch = {
            "metadata": {"resourceVersion": cache.versions[name]},
            "spec": {"move": None} | spec.to_json(),
        }
        return lambda: self._send(cache, "PATCH", record.KIND.path(name=name), patch)

    def _deletion(self, resource: Resource) -> Write:
        cache = self._resources[resource.KIND]
        log.info("deleting", kind=resource.KIND.name, name=resource.name)
        body = {"preconditions": {"resourceVersion": cache.versions[resource.key]}}
        return lambda: self._send(cache, "DELETE", resource.KIND.path(name=resource.name), body)

    def _status_write(self, update: status.Update) -> Write:
        resource, metadata = update.resource, update.resource.metadata
        cache = self._resources[resource.KIND]
        patch = {
            "metadata": {"resourceVersion": cache.versions[resource.key]},
            "status": update.status.to_json(),
        }

        async def write() -> None:
            await self._send(
                cache, "PATCH", resource.KIND.path(metadata.namespace, metadata.name) + "/status", patch
            )
            for notice in update.notices:
                await self._announce(resource, notice)

        return write

    async def _announce(self, resource: Resource, notice: status.Notice) -> None:
        metadata, finding = resource.metadata, notice.finding
        (log.warning if notice.warning else log.info)(
            finding.message, reason=finding.reason, kind=resource.KIND.name, key=resource.key
        )
        event = {
            "metadata": {"name": f"{metadata.name[:200].rstrip('.-')}.{time.time_ns():x}"},
            "involvedObject": {
                "apiVersion": API_VERSION,
                "kind": resource.KIND.name,
                "namespace": metadata.namespace,
                "name": metadata.name,
                "uid": metadata.uid,
            },
            "type": "Warning" if notice.warning else "Normal",
            "reason": finding.reason,
            "message": finding.message,
            "source": {"component": "egress-controller"},
            "firstTimestamp": _timestamp(),
            "lastTimestamp": _timestamp(),
            "count": 1,
        }
        await self._client.write("POST", core.EVENT.path(metadata.namespace or "default"), event)


def _timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _export(cluster: Cluster) -> None:
    POLICIES.clear()
    conditions = (policy.status.condition("Ready") for policy in cluster.policies.values())
    for reason, count in Tally(condition.reason for condition in conditions if condition).items():
        POLICIES.labels(reason).set(count)
    POOL.clear()
    for name, gateway in cluster.gateways.items():
        POOL.labels(name, "allocated").set(gateway.status.allocated)
        POOL.labels(name, "free").set(int(gateway.status.free))
