"""Judges a tracked flow against the plan."""

from collections.abc import Container
from ipaddress import ip_address
from typing import Protocol

from agent.plan.model import DIRECT, NodePlan
from gateway.api.transit import address_index

_PROTOCOLS = {6: "tcp", 17: "udp", 132: "sctp"}


class Tracked(Protocol):
    @property
    def protocol(self) -> int: ...
    @property
    def source(self) -> bytes: ...
    @property
    def target(self) -> bytes: ...
    @property
    def target_port(self) -> int: ...
    @property
    def translated(self) -> bytes: ...
    @property
    def mark(self) -> int: ...


def is_stale(plan: NodePlan, flow: Tracked, own_addresses: Container[bytes]) -> bool:
    """Whether the flow's source is translated otherwise than a new flow's would be."""
    transit = plan.network.transit
    if transit.holds(flow.source):
        return plan.served_by_index.get(address_index(flow.source)) != flow.translated
    verdict = DIRECT
    if (rules := plan.rules_by_address.get(flow.source)) and flow.target not in own_addresses:
        verdict = plan.verdict(
            rules, ip_address(flow.target), _PROTOCOLS.get(flow.protocol, ""), flow.target_port
        )
    if verdict == DIRECT:
        return transit.holds(flow.translated)
    return (
        verdict not in plan.slots
        or flow.translated != plan.transit_address(verdict).packed
        or flow.mark & plan.marks.mask != plan.marks.of(verdict)
    )


def may_strand_flows(before: NodePlan, after: NodePlan) -> bool:
    """Whether a flow that was right under one plan can be stale under the next."""

    def decisive(plan: NodePlan) -> tuple[object, ...]:
        selected = [pod for pod in plan.pods if pod.rules]
        return selected, plan.slots, plan.served, plan.node, plan.network, selected and plan.inside

    return decisive(before) != decisive(after)
