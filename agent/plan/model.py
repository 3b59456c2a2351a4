"""NodePlan: everything that one node's kernel should hold, as a frozen value."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

from gateway.api.addresses import Address, AddressSet
from gateway.api.matching import Ports
from gateway.api.network import NetworkSpec, Peer

# A verdict is a slot (1 and up), which stands for an egress address, or one of these.
DIRECT = 0
# Drop in silence: the answer is about to change, and the client's retry will get through.
HOLD = -1
REFUSE = -2


@dataclass(frozen=True, slots=True)
class Rule:
    family: int
    destinations: AddressSet
    ports: tuple[Ports, ...]
    verdict: int


@dataclass(frozen=True, slots=True)
class Link:
    """Where a pod's packets come in. It tells the pod from the next one to get its address."""

    index: int
    # Set behind a bridge, which all pods share.
    mac: str = ""


@dataclass(frozen=True, slots=True)
class PodEntry:
    address: Address
    link: Link
    # The first that matches decides. None matching means DIRECT.
    rules: tuple[Rule, ...]


@dataclass(frozen=True, slots=True)
class Grant:
    address: Address
    index: int


@dataclass(frozen=True)
class Marks:
    """Spreads verdicts over the bits of the packet mark that are ours."""

    mask: int

    @property
    def slots(self) -> int:
        return (1 << self.mask.bit_count()) - 3

    def of(self, verdict: int) -> int:
        return _spread(verdict % (self.slots + 3), self.mask)


@lru_cache(maxsize=4096)
def _spread(number: int, mask: int) -> int:
    bits = (bit for bit in range(32) if mask >> bit & 1)
    return sum((number >> place & 1) << bit for place, bit in enumerate(bits))


@dataclass(frozen=True)
class NodePlan:
    network: NetworkSpec
    marks: Marks
    # None until the controller has numbered this node.
    node: Peer | None
    peers: tuple[Peer, ...]
    nodes: AddressSet
    inside: AddressSet
    pod_ranges: AddressSet
    # The rules for an address in pod_ranges that is no known pod's.
    hold: tuple[Rule, ...]
    pods: tuple[PodEntry, ...]
    slots: Mapping[int, Grant]
    # What this node translates to, as a gateway.
    served: tuple[Grant, ...]
    # The stamp of each policy that selects a pod here, and its addresses' indexes.
    applied: tuple[tuple[str, tuple[int, ...]], ...]
    error: str = ""

    @cached_property
    def rules_by_address(self) -> dict[bytes, tuple[Rule, ...]]:
        return {pod.address.packed: pod.rules for pod in self.pods}

    @cached_property
    def served_by_index(self) -> dict[int, bytes]:
        return {grant.index: grant.address.packed for grant in self.served}

    @cached_property
    def rule_lists(self) -> tuple[tuple[Rule, ...], ...]:
        return tuple(dict.fromkeys(pod.rules for pod in self.pods if pod.rules))

    def transit_address(self, slot: int) -> Address:
        assert self.node is not None, "a node without an index has no slots"
        grant = self.slots[slot]
        return self.network.transit.address(grant.address.version, self.node.index, grant.index)

    def verdict(self, rules: tuple[Rule, ...], destination: Address, protocol: str, port: int) -> int:
        if destination in self.inside:
            return DIRECT
        for rule in rules:
            on_port = any(
                each.protocol == protocol and each.first <= port <= each.last for each in rule.ports
            )
            if (on_port or not rule.ports) and destination in rule.destinations:
                return rule.verdict
        return DIRECT
