"""Tells the relay which pod and policy a connection belongs to, and which address to dial the exit from."""

import logging
import socket
from ipaddress import ip_address
from typing import Any

from agent.kernel import conntrack, netlink
from agent.kernel.conntrack import Key
from agent.plan.rules import RELAY, RELAY_INDEX, Rule, first_match
from agent.relay.hosts import AllowedHosts
from agent.relay.reasons import Failure, Reason
from agent.relay.routes import Accepted, Refusal, Route
from gateway.api.addresses import AddressSet, Ports
from gateway.api.transit import address_index

_TUNNEL = b"egw0"


def _packed(host: str) -> bytes:
    return socket.inet_pton(socket.AF_INET6 if ":" in host else socket.AF_INET, host)


def _allowed(policy: str, patterns: list[str]) -> AllowedHosts | None:
    try:
        return AllowedHosts.parse(patterns) if patterns else None
    except ValueError as error:
        # The API server should have refused it. One policy's mistake must not stop the others.
        logging.error("%s allows no host: %s", policy, error)
        return AllowedHosts.parse([])


class Router:
    """Made anew from each of the agent's orders."""

    def __init__(self, orders: dict[str, Any], lookups: netlink.Netlink) -> None:
        self._lookups = lookups
        rule_lists = [
            tuple(
                Rule(
                    family,
                    AddressSet(tuple(map(tuple, spans))),
                    tuple(map(Ports._make, ports)),
                    verdict,
                    policy,
                )
                for family, spans, ports, verdict, policy in rules
            )
            for rules in orders["rule_lists"]
        ]
        self._pods = {_packed(address): (name, rule_lists[place]) for address, name, place in orders["pods"]}
        self._policies = {
            key: (tuple(exits), _allowed(key, hosts), source)
            for key, (exits, hosts, source) in orders["policies"].items()
        }
        self._marks: dict[int, list[int]] = dict(orders["marks"])

    def __call__(self, accepted: Accepted) -> Route | Refusal:
        peer, local = accepted.peer, accepted.local
        assert local
        # A connection is tracked twice: from the pod into the hairpin, and from the hairpin to us.
        inner = conntrack.find(
            self._lookups, Key(conntrack.TCP, _packed(local.host), _packed(peer.host), local.port, peer.port)
        )
        outer = (
            inner
            and address_index(inner.source) == RELAY_INDEX
            and conntrack.find(self._lookups, inner.key.reversed())
        )
        if not outer or outer.source not in self._pods:
            return Refusal("the connection is not from a selected pod")
        pod, rules = self._pods[outer.source]
        rule = first_match(rules, ip_address(outer.target), "tcp", outer.target_port)
        if rule is None or rule.verdict != RELAY:
            return Refusal("no policy with exits covers this destination any more", pod)
        return Route(pod, rule.policy, *self._policies[rule.policy])

    def prepare(self, sock: socket.SocketType, source: int) -> None:
        """Make a socket leave by a policy's address. `source` stands for that policy's addresses."""
        ipv6 = sock.family == socket.AF_INET6
        mark = self._marks.get(source, (0, 0))[ipv6]
        if not mark:
            message = f"cannot be reached over IPv{6 if ipv6 else 4}: the policy has no such address"
            raise Failure(Reason.NO_SOURCE, message)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, netlink.u32(mark))
        # Should the mark's rule be gone, the packet dies in the tunnel and does not show the node's address.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, _TUNNEL)
