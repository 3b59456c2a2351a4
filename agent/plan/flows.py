"""Judges a tracked flow against the plan."""

from collections.abc import Container
from ipaddress import ip_address
from typing import Protocol

from agent.plan.model import NodePlan
from agent.plan.rules import DIRECT, RELAY_INDEX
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
        index = address_index(flow.source)
        return index != RELAY_INDEX and plan.served_by_index.get(index) != flow.translated
    if flow.source in own_addresses and transit.holds(flow.translated):
        # The relay's connection to an exit.
        return all(flow.translated != address.packed for address in plan.translations.values())
    verdict = DIRECT
    if (rules := plan.rules_by_address.get(flow.source)) and flow.target not in own_addresses:
        verdict = plan.verdict(
            rules, ip_address(flow.target), _PROTOCOLS.get(flow.protocol, ""), flow.target_port
        )
    if verdict == DIRECT:
        return transit.holds(flow.translated)
    expected = plan.translations.get((verdict, 4 if len(flow.source) == 4 else 6))
    return (
        expected is None
        or flow.translated != expected.packed
        or flow.mark & plan.marks.mask != plan.marks.of(verdict)
    )


def may_strand_flows(before: NodePlan, after: NodePlan) -> bool:
    """Whether a flow that was right under one plan can be stale under the next."""

    def decisive(plan: NodePlan) -> tuple[object, ...]:
        selected = [pod for pod in plan.pods if pod.rules]
        return selected, plan.translations, plan.served, plan.node, plan.network, selected and plan.inside

    return decisive(before) != decisive(after)
