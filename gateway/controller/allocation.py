"""Decides which policy leaves by which address. Makes no API call, and takes nothing from a namespace."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from gateway.api.addresses import FAMILIES, Address, parse_address, record_name
from gateway.api.gateway import AddressSpec, by_index
from gateway.api.matching import claims_of
from gateway.api.model import Finding, object_key
from gateway.api.policy import EgressPolicy
from gateway.api.transit import MAX_ADDRESSES
from gateway.controller.cluster import Cluster
from gateway.controller.network import free_indexes
from gateway.controller.pools import Pool, reservations

_REMEMBERED_POLICIES = 64


@dataclass
class Allocation:
    # Every record that should exist, by name.
    specs: dict[str, AddressSpec] = field(default_factory=dict)
    granted: dict[str, list[Address]] = field(default_factory=dict)
    refusals: dict[str, Finding] = field(default_factory=dict)
    last_index: int = 0


def allocate(cluster: Cluster, pools: Mapping[str, Pool], last_index: int = 0) -> Allocation:
    return _Allocator(cluster, pools, last_index).run()


def _needed_families(policy: EgressPolicy) -> set[int]:
    families = {claim.family for claim in claims_of(policy)}
    # With exits, it is the proxy's family that counts, and a name may have either.
    return set(FAMILIES) if families and policy.spec.exits else families


class _Allocator:
    def __init__(self, cluster: Cluster, pools: Mapping[str, Pool], last_index: int) -> None:
        self.cluster, self.pools = cluster, pools
        self.reserved = reservations(cluster)
        self.specs = {record.address: record.spec for record in cluster.records.values()}
        self.users: dict[Address, list[str]] = defaultdict(list)
        self.held: Counter[tuple[str, str, int]] = Counter(
            (s.gateway, s.namespace, address.version) for address, s in self.specs.items()
        )
        self.unused: dict[tuple[str, int], Iterator[Address]] = {}

        taken = {spec.index for spec in self.specs.values()}
        taken.update(index for report in cluster.reports.values() for index in report.indexes)
        self.result = Allocation(last_index=last_index or max(taken, default=0))
        self.indexes = free_indexes(self.result.last_index, MAX_ADDRESSES, taken)

        self.history: dict[str, list[Address]] = defaultdict(list)
        in_order = sorted(self.specs.items(), key=lambda entry: record_name(entry[0]))
        for names in ("policies", "former_policies"):
            for address, spec in in_order:
                for name in getattr(spec, names):
                    self.history[object_key(spec.namespace, name)].append(address)

    def run(self) -> Allocation:
        self.renumber_duplicates()
        by_age = sorted(self.cluster.policies.values(), key=lambda policy: policy.seniority)
        admitted = [policy for policy in by_age if policy.spec.address_count and self.admit(policy)]
        # Requests go first, then what policies had before, so that a newcomer takes neither.
        for policy in admitted:
            for address in policy.requested:
                self.settle(policy, self.assign(policy, address))
        wishes = [(policy, family) for policy in admitted for family in self.automatic_families(policy)]
        for policy, family in [wish for wish in wishes if not self.recall(*wish)]:
            self.settle(policy, self.choose(policy, family))
        self.write_records()
        return self.result

    def next_index(self) -> int | None:
        index = next(self.indexes, None)
        self.result.last_index = index or self.result.last_index
        return index

    def renumber_duplicates(self) -> None:
        keepers = by_index(self.cluster.records.values())
        for _, record in sorted(self.cluster.records.items()):
            if keepers[record.spec.index] is not record and (index := self.next_index()):
                self.specs[record.address] = record.spec.but(index=index)

    def settle(self, policy: EgressPolicy, outcome: Address | Finding) -> None:
        if isinstance(outcome, Finding):
            self.result.refusals.setdefault(policy.key, outcome)
        else:
            self.users[outcome].append(policy.name)
            self.result.granted.setdefault(policy.key, []).append(outcome)

    def admit(self, policy: EgressPolicy) -> bool:
        name, namespace = policy.spec.gateway, policy.metadata.namespace
        gateway = self.cluster.gateways.get(name)
        if gateway is None:
            message = f"there is no EgressGateway named {name}; create it, or set spec.gateway"
            self.settle(policy, Finding("GatewayNotFound", message))
        elif not gateway.admits(policy, self.cluster.namespaces):
            message = (
                f"the EgressGateway {name} does not admit the namespace {namespace};"
                " ask an administrator to cover it with the gateway's spec.namespaceSelector"
            )
            self.settle(policy, Finding("NamespaceNotAllowed", message))
        elif not (needed := _needed_families(policy)):
            message = "spec.excludedCIDRs leaves nothing of spec.destinationCIDRs; narrow the exclusions"
            self.settle(policy, Finding("NoDestinations", message))
        elif policy.requested and not needed & {address.version for address in policy.requested}:
            message = f"all destinations are IPv{min(needed)}; request an IPv{min(needed)} address"
            self.settle(policy, Finding("WrongAddressFamily", message))
        return policy.key not in self.result.refusals

    def automatic_families(self, policy: EgressPolicy) -> list[int]:
        if policy.requested:
            return []
        needed = _needed_families(policy)
        offered = set(self.pools[policy.spec.gateway].servable.families())
        if self.cluster.gateway_nodes[policy.spec.gateway] and not self.cluster.nodes_for(
            policy.spec.gateway, 6
        ):
            offered.discard(6)
        offered.update(
            address.version
            for address in self.history[policy.key]
            if self.specs[address].gateway == policy.spec.gateway
        )
        # With nothing on offer, go on with one family so that the policy hears why.
        return sorted(needed & offered) or [min(needed)]

    def assign(self, policy: EgressPolicy, address: Address) -> Address | Finding:
        """Grant this very address, or say why not."""
        gateway, namespace = policy.spec.gateway, policy.metadata.namespace
        pool, spec = self.pools[gateway], self.specs.get(address)
        if spec and spec.namespace != namespace:
            holder = "another namespace" if spec.namespace else "a ClusterEgressPolicy"
            remedy = (
                f"choose another, or ask an administrator to delete the EgressAddress {record_name(address)}"
            )
            return Finding("AddressTaken", f"{address} belongs to {holder}; {remedy}")
        if address not in (pool.servable if spec and spec.gateway == gateway else pool.grantable):
            remedy = (
                "request one from the pool"
                if policy.requested
                else f"delete the EgressAddress {record_name(address)}"
            )
            message = (
                f"{address} is not in the pool of the EgressGateway {gateway}; have it added, or {remedy}"
            )
            return pool.fault_at(address) or Finding("AddressOutsidePool", message)
        if spec and spec.gateway == gateway:
            return address
        if spec is None and self.reserved.get(address, {namespace}) != {namespace}:
            return Finding("AddressReserved", f"{address} is reserved for another namespace; choose another")
        if refusal := self.over_quota(policy, address.version):
            return refusal
        if spec:
            # The address has moved to this gateway's pool, unless the old one still lists it.
            if spec.gateway in self.pools and address in self.pools[spec.gateway].servable:
                message = f"{address} is served by the EgressGateway {spec.gateway}; set spec.gateway to that"
                return Finding("AddressTaken", message)
            self.specs[address] = spec.but(gateway=gateway)
        elif index := self.next_index():
            self.specs[address] = AddressSpec(
                address=str(address), gateway=gateway, namespace=namespace, index=index
            )
        else:
            message = f"a cluster holds at most {MAX_ADDRESSES} addresses; delete retained EgressAddresses"
            return Finding("TooManyAddresses", message)
        self.held[gateway, namespace, address.version] += 1
        return address

    def over_quota(self, policy: EgressPolicy, family: int) -> Finding | None:
        gateway, namespace = policy.spec.gateway, policy.metadata.namespace
        quota = self.cluster.gateways[gateway].spec.max_addresses_per_namespace
        if not namespace or quota is None or self.held[gateway, namespace, family] < quota:
            return None
        return Finding(
            "QuotaExceeded",
            f"the EgressGateway {gateway} allows a namespace {quota} IPv{family} addresses; share one with"
            " spec.egressIP, or ask an administrator to raise maxAddressesPerNamespace",
        )

    def recall(self, policy: EgressPolicy, family: int) -> bool:
        """Give a policy what it had. If that fails it is refused: an address never changes by itself."""
        gateway = policy.spec.gateway
        for address in self.history[policy.key]:
            ours = self.specs[address].gateway == gateway or address in self.pools[gateway].grantable
            if address.version == family and ours:
                self.settle(policy, self.assign(policy, address))
                return True
        # A restore may have brought the policy's status without the records.
        for address in map(parse_address, policy.status.addresses):
            if address.version == family and not isinstance(self.assign(policy, address), Finding):
                self.settle(policy, address)
                return True
        return False

    def choose(self, policy: EgressPolicy, family: int) -> Address | Finding:
        """A reserved address, else an unused one, else one that the namespace has retained."""
        gateway, namespace = policy.spec.gateway, policy.metadata.namespace
        pool = self.pools[gateway]
        refusal = self.over_quota(policy, family)
        if refusal is None:
            for address, namespaces in self.reserved.items():
                free = address not in self.specs and address in pool.grantable
                if free and namespaces == {namespace} and address.version == family:
                    return self.assign(policy, address)
            for address in self.unused.setdefault((gateway, family), pool.automatic(family)):
                if address not in self.specs and address not in self.reserved:
                    return self.assign(policy, address)
        # Not for cluster policies: theirs would pass to other namespaces' pods unasked.
        for address, spec in (
            sorted(self.specs.items(), key=lambda entry: entry[1].index) if namespace else ()
        ):
            ours = (spec.namespace, spec.gateway, address.version) == (namespace, gateway, family)
            if ours and address in pool.servable and not self.users[address] and not self.awaited(spec):
                return address
        if refusal or pool.faults:
            return refusal or pool.faults[0][1]
        return Finding(
            "PoolExhausted",
            f"the EgressGateway {gateway} has no free IPv{family} address; ask an administrator to add some to"
            " its spec.addresses, or to delete retained EgressAddresses",
        )

    def awaited(self, spec: AddressSpec) -> bool:
        """Whether a policy that had the address is refused for now, perhaps over a typo."""
        names = spec.policies + spec.former_policies
        return any(object_key(spec.namespace, name) in self.result.refusals for name in names)

    def write_records(self) -> None:
        for address, spec in self.specs.items():
            gateway = self.cluster.gateways.get(spec.gateway)
            reclaims = gateway is not None and gateway.spec.reclaim_policy == "Delete"
            if reclaims and not self.users[address] and not self.awaited(spec):
                continue
            former = [
                name
                for name in dict.fromkeys(spec.policies + spec.former_policies)
                if not any(
                    granted.version == address.version
                    for granted in self.result.granted.get(object_key(spec.namespace, name), ())
                )
            ]
            self.result.specs[record_name(address)] = spec.but(
                policies=tuple(sorted(self.users[address])),
                former_policies=tuple(former[:_REMEMBERED_POLICIES]),
            )
