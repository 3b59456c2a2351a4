"""Short ways to write the objects that the pure code reads."""

from gateway.api.core import Node, Pod
from gateway.api.gateway import EgressAddress, EgressGateway
from gateway.api.network import EgressNetwork, NetworkStatus, NodeStatus, Peer
from gateway.api.policy import ClusterEgressPolicy, EgressPolicy
from gateway.controller.allocation import allocate
from gateway.controller.cluster import Cluster
from gateway.controller.placement import place
from gateway.controller.pools import check_pools


def metadata(key, age=0):
    namespace, _, name = key.rpartition("/")
    return {"name": name, "namespace": namespace, "uid": f"uid-{name}", "creationTimestamp": f"{age:08}"}


def policy(key, age=0, **spec):
    kind, scope = (EgressPolicy, {}) if "/" in key else (ClusterEgressPolicy, {"namespaceSelector": {}})
    return kind.model_validate({"metadata": metadata(key, age), "spec": {"selector": {}} | scope | spec})


def gateway(name="default", age=0, **spec):
    defaults = {"nodeSelector": {}, "namespaceSelector": {}, "addresses": ["203.0.113.10-203.0.113.20"]}
    return EgressGateway.model_validate({"metadata": metadata(name, age), "spec": defaults | spec})


def pod(key, node="n1", addresses=(), created="", **labels):
    namespace, name = key.split("/")
    return Pod(namespace, name, f"uid-{name}", labels, node, tuple(addresses), created)


class World:
    """A cluster in which the controller's decisions are stored at once."""

    def __init__(self, *objects, nodes=2):
        self.gateways, self.policies, self.records, self.pods, self.reports = {}, {}, {}, {}, {}
        self.nodes = {}
        self.namespaces = {name: {"name": name} for name in ("a", "b", "c")}
        self.steady, self.clock = set(), 0
        for _ in range(nodes):
            self.add_node()
        self.put(*objects)

    def add_node(self):
        number = len(self.nodes) + 1
        name = f"n{number}"
        self.nodes[name] = Node(name, {}, (f"192.0.2.{number}",), (f"10.244.{number}.0/24",))
        self.reports[name] = NodeStatus()

    def put(self, *objects):
        for each in objects:
            (self.gateways if isinstance(each, EgressGateway) else self.policies)[each.key] = each
        return self.sync()

    def drop(self, key):
        del self.policies[key]
        return self.sync()

    def cluster(self):
        peers = [
            Peer(name=name, address=node.addresses[0], index=int(name[1:]))
            for name, node in self.nodes.items()
        ]
        network = EgressNetwork(metadata=metadata("cluster"), status=NetworkStatus(peers=peers))
        return Cluster(
            network,
            self.gateways,
            self.policies,
            self.records,
            self.reports,
            self.nodes,
            self.pods,
            self.namespaces,
        )

    def decide(self):
        cluster = self.cluster()
        self.allocation = allocate(cluster, check_pools(cluster))
        return place(cluster, self.allocation.specs, self.steady)

    def store(self, name, spec):
        self.clock += 1
        old = self.records.get(name)
        self.records[name] = (
            old.but(spec=spec) if old else EgressAddress(metadata=metadata(name, self.clock), spec=spec)
        )

    def sync(self):
        specs = self.decide()
        self.records = {name: record for name, record in self.records.items() if name in specs}
        for name, spec in specs.items():
            self.store(name, spec)
        return self

    def outcome(self, key):
        """A policy's addresses, or why it is refused."""
        if refusal := self.allocation.refusals.get(key):
            return refusal.reason
        return " ".join(map(str, self.allocation.granted[key]))
