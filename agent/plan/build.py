"""From this node's view of the cluster to its NodePlan."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from agent.plan.model import Grant, Link, Marks, NodePlan, PodEntry, Relayed, Surroundings
from agent.plan.rules import HOLD, REFUSE, RELAY, RELAY_INDEX, Rule
from gateway.api.addresses import NEVER_ROUTED, Address, AddressSet, Ports, parse_address
from gateway.api.core import Pod
from gateway.api.exits import EgressExit, is_authorised, usable_exits
from gateway.api.gateway import EgressAddress, EgressGateway, by_index
from gateway.api.matching import Claim, PolicyIndex, claims_of, ranked_claims
from gateway.api.model import Labels
from gateway.api.network import EgressNetwork, applied_stamp
from gateway.api.policy import EgressPolicy
from gateway.api.transit import source_number


@dataclass(frozen=True)
class View:
    node: str
    network: EgressNetwork
    gateways: Mapping[str, EgressGateway]
    policies: Mapping[str, EgressPolicy]
    records: Mapping[str, EgressAddress]
    namespaces: Mapping[str, Labels]
    # This node's pods, and for each pod address that is certain, the pod's key and link.
    pods: Mapping[str, Pod]
    attachments: Mapping[str, tuple[str, Link]]
    # Indexes of addresses that this node still owns or has just handed over.
    held: Collection[int] = ()
    exits: Mapping[str, EgressExit] = field(default_factory=dict)
    # From the Node itself, so that new pods are held also while the controller does not know the node.
    pod_cidrs: tuple[str, ...] = ()
    surroundings: Surroundings = field(default_factory=Surroundings)

    def can_use(self, address: Address) -> bool:
        # Answering for the router's address would take down the whole link.
        return (address.version == 4 or self.surroundings.ipv6) and str(
            address
        ) not in self.surroundings.routers


@dataclass(frozen=True)
class Slots:
    """Which address index has which slot. Flows carry the slot in their mark, so it must not change."""

    marks: Marks
    by_index: Mapping[int, int] = field(default_factory=dict)
    last: int = 0

    def for_indexes(self, indexes: Iterable[int]) -> "Slots":
        wanted, size = sorted(indexes), self.marks.slots
        kept = {index: self.by_index[index] for index in wanted if index in self.by_index}
        taken = set(kept.values())
        # Round-robin, so that a slot rests while the flows that carried it are swept away.
        free = (slot for step in range(size) if (slot := (self.last + step) % size + 1) not in taken)
        added = dict(zip((index for index in wanted if index not in kept), free, strict=False))
        return Slots(self.marks, kept | added, next(reversed(added.values()), self.last))


def _grants(view: View, authorised: Collection[str]) -> dict[str, dict[int, Grant]]:
    """Each policy's address per family. A record that an edit has overtaken does not count."""
    grants: dict[str, dict[int, Grant]] = defaultdict(dict)
    for index, record in sorted(by_index(view.records.values()).items()):
        for policy in (view.policies[key] for key in record.policy_keys if key in authorised):
            wanted = not policy.requested or record.address in policy.requested
            if wanted and policy.spec.address_count and record.spec.gateway == policy.spec.gateway:
                grants[policy.key].setdefault(record.address.version, Grant(record.address, index))
    return grants


def _hold_rules(policies: Iterable[EgressPolicy]) -> tuple[Rule, ...]:
    covered: dict[tuple[int, tuple[Ports, ...]], list[AddressSet]] = defaultdict(list)
    for policy in policies:
        for claim in claims_of(policy):
            covered[claim.family, claim.ports].append(claim.destinations)
    return tuple(
        Rule(family, AddressSet.union(sets), ports, HOLD) for (family, ports), sets in sorted(covered.items())
    )


def _merged(rules: Iterable[Rule]) -> tuple[Rule, ...]:
    merged: list[Rule] = []
    for rule in rules:
        if merged and replace(merged[-1], destinations=rule.destinations) == rule:
            rule = replace(rule, destinations=merged.pop().destinations | rule.destinations)
        merged.append(rule)
    return tuple(merged)


def _through_the_relay(claim: Claim) -> Iterator[Rule]:
    """A proxy carries only TCP. Refusing the rest at once makes QUIC fall back."""
    tcp = tuple(ports for ports in claim.ports or [Ports("tcp", 0, 65535)] if ports.protocol == "tcp")
    if tcp:
        yield Rule(claim.family, claim.destinations, tcp, RELAY, claim.policy)
    if tcp != claim.ports:
        yield Rule(claim.family, claim.destinations, claim.ports, REFUSE)


def _source(grants: Mapping[int, Grant]) -> int:
    return source_number({family: grant.index for family, grant in grants.items()})


def build_plan(view: View, slots: Slots) -> tuple[NodePlan, Slots]:
    status = view.network.status
    node = next((peer for peer in status.peers if peer.name == view.node), None)
    authorised = {
        key
        for key, policy in view.policies.items()
        if is_authorised(policy, view.gateways, view.exits, view.namespaces)
    }
    index = PolicyIndex(view.policies.values(), view.namespaces)
    # A pod whose namespace we have not seen stays held: a cluster policy may select it.
    selecting = {
        key: index.selecting(pod) for key, pod in view.pods.items() if pod.namespace in view.namespaces
    }
    local = sorted({key for keys in selecting.values() for key in keys})

    grants = _grants(view, authorised)
    checks = [
        (name, checker.policy)
        for name, exit in sorted(view.exits.items())
        for checker in exit.status.checkers
        if node and checker.node == view.node and (not checker.policy or grants[checker.policy])
    ]
    in_use = [*local, *(key for _, key in checks)] if node else []
    wanted = {
        grant.index: grant for key in in_use for grant in grants[key].values() if view.can_use(grant.address)
    }
    slots = slots.for_indexes(wanted)
    relayed = {
        key: Relayed(exits, view.policies[key].spec.allowed_hosts, _source(grants[key]))
        for key in (local if node else ())
        if (exits := usable_exits(view.policies[key], view.exits, view.namespaces))
        and (grants[key] or view.policies[key].spec.address_count == 0)
    }

    def rules_for(claim: Claim) -> Iterable[Rule]:
        policy, granted = view.policies[claim.policy], grants[claim.policy]
        if claim.policy in relayed:
            return _through_the_relay(claim)
        if claim.family in granted and not policy.spec.exits:
            verdict = slots.by_index.get(granted[claim.family].index, REFUSE) if node else HOLD
        else:
            # Refusing IPv6 at once lets a client fall back to the IPv4 address.
            verdict = REFUSE if policy.settled or (claim.family == 6 and granted) else HOLD
        return [Rule(claim.family, claim.destinations, claim.ports, verdict)]

    rules = {
        keys: _merged(
            rule for claim in ranked_claims(view.policies[key] for key in keys) for rule in rules_for(claim)
        )
        for keys in set(selecting.values())
    }
    pod_addresses = [*view.attachments, *(address for pod in view.pods.values() for address in pod.addresses)]
    pod_ranges = AddressSet.parse([*status.pod_cidrs, *view.pod_cidrs, *pod_addresses])
    attached = {key for key, _ in view.attachments.values()}
    unattached = {policy for key, policies in selecting.items() if key not in attached for policy in policies}
    too_many = f"its pods use {len(wanted)} addresses, and --mark-mask has room for {slots.marks.slots}"
    plan = NodePlan(
        network=view.network.spec,
        marks=slots.marks,
        node=node,
        peers=status.peers,
        nodes=AddressSet.parse(status.node_cidrs),
        inside=AddressSet.parse(status.inside_cidrs) | pod_ranges | NEVER_ROUTED,
        pod_ranges=pod_ranges,
        # One that is not authorised holds others only while a pod of its own is starting here.
        hold=_hold_rules(view.policies[key] for key in authorised | unattached),
        pods=tuple(
            PodEntry(parse_address(address), link, rules[selecting[key]])
            for address, (key, link) in sorted(view.attachments.items())
            if key in selecting
        ),
        slots={slot: wanted[index] for index, slot in slots.by_index.items()},
        served=tuple(
            Grant(record.address, index)
            for index, record in sorted(by_index(view.records.values()).items())
            if node
            and record.spec.nodes
            and view.can_use(record.address)
            and (view.node in record.spec.nodes or index in view.held)
        ),
        applied=tuple(
            (
                applied_stamp(view.policies[key], (grant.address for grant in grants[key].values())),
                tuple(grant.index for grant in grants[key].values())
                + ((RELAY_INDEX,) if key in relayed else ()),
            )
            for key in (local if node else ())
        ),
        relayed=relayed,
        watched={
            name: tuple(_source(grants[key]) for each, key in checks if each == name) for name, _ in checks
        },
        sources={
            _source(grants[key]): {
                family: slots.by_index[grant.index]
                for family, grant in grants[key].items()
                if grant.index in slots.by_index
            }
            for key in (*relayed, *(key for _, key in checks))
        },
        error=too_many if len(wanted) > len(slots.by_index) else "",
    )
    return plan, slots
