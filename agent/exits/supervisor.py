"""The agent's side of the relay: gives it its orders, and reports on the exits."""

import asyncio
import os
import random
from collections.abc import Callable, Mapping
from contextlib import suppress
from time import monotonic
from typing import Any

from agent.child import Child
from agent.exits.settings import Secret, credentials_of
from agent.plan.build import View
from agent.plan.model import NodePlan
from agent.relay.reasons import Reason
from gateway.api.addresses import FAMILIES
from gateway.api.exits import EgressExit
from gateway.api.model import Finding
from gateway.api.network import ExitReport

_REASONS = {
    Reason.AUTH: "ProxyAuthenticationFailed",
    Reason.FORBIDDEN: "ProxyForbidden",
    Reason.SERVER_ERROR: "ProxyServerError",
    Reason.DNS: "DNSFailed",
    Reason.TLS: "TLSFailed",
    Reason.REFUSED: "ConnectionRefused",
    Reason.UNREACHABLE: "Unreachable",
    Reason.SILENT: "ProxySilent",
    Reason.CLOSED: "ConnectionClosed",
    Reason.BAD_REPLY: "NotAProxy",
}
_ANSWER_WITHIN = 0.5
# With a thousand nodes, the few that speak first tell the controller, and the rest then need not.
_LONGEST_RETICENCE, _RETICENCE_PER_NODE = 5.0, 0.02


class Exits:
    def __init__(self, on_change: Callable[[], None], drain_seconds: float) -> None:
        self._on_change, self._drain_seconds = on_change, drain_seconds
        self._audit_fd = os.dup(1)
        self._child = Child("agent.exits.process", self._heard, lend=self._audit_fd)
        self._answered = asyncio.Event()
        self._orders: dict[str, Any] = {}
        self._serial = 0
        self._exits: dict[str, EgressExit] = {}
        self._watched: Mapping[str, tuple[int, ...]] = {}
        self._faults: dict[str, Finding] = {}
        self._reticence = 0.0
        # For each exit that our own traffic finds down: when we may say so, and whether we have.
        self._complain_at: dict[str, float] = {}
        self._complained: set[str] = set()

    @property
    def error(self) -> str:
        return self._child.error

    @property
    def starting(self) -> bool:
        return bool(self._orders) and not self._child.state

    def _heard(self) -> None:
        self._answered.set()
        self._on_change()

    async def _until_obeyed(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_ANSWER_WITHIN):
                while self._child.state and self._child.state["serial"] < self._serial:
                    self._answered.clear()
                    await self._answered.wait()

    async def configure(self, view: View, plan: NodePlan, secrets: Mapping[str, Secret]) -> None:
        """Returns once a running relay knows the plan, so that it can place the first connection steered to it."""
        names = {*plan.watched, *(name for route in plan.relayed.values() for name in route.exits)}
        self._exits, self._watched = {name: view.exits[name] for name in sorted(names)}, plan.watched
        self._reticence = min(len(plan.peers) * _RETICENCE_PER_NODE, _LONGEST_RETICENCE)
        self._faults, exits = {}, []
        for name, exit in self._exits.items():
            credentials = credentials_of(exit, secrets)
            if isinstance(credentials, Finding):
                self._faults[name] = credentials
                continue
            exits.append(
                {
                    "name": name,
                    "url": exit.spec.url,
                    "credentials": credentials and [credentials.user.hex(), credentials.password.hex()],
                    "ca_bundle": exit.spec.ca_bundle,
                    "targets": exit.spec.health_check.targets,
                    "watched": plan.watched.get(name, ()),
                }
            )
        needed = bool(names) and plan.node is not None
        if not needed and not self._orders:
            return
        orders = self._routing_orders(view, plan) | {
            "exits": exits,
            "listen": [str(plan.relay_address(family)) for family in plan.pod_families],
            "port": plan.network.heartbeat_port,
            "audit_fd": self._audit_fd,
            "drain_seconds": self._drain_seconds,
        }
        if orders != self._orders:
            self._orders, self._serial = orders, self._serial + 1
            self._child.configure(
                orders | {"serial": self._serial}, identity=(orders["listen"], orders["port"])
            )
            await self._until_obeyed()
        if not needed:
            # Only now: its last orders had it end the connections that no policy covers any more.
            self._orders = {}
            self._child.stop()

    def _routing_orders(self, view: View, plan: NodePlan) -> dict[str, Any]:
        pods = [pod for pod in plan.pods if any(rule.policy for rule in pod.rules)]
        places = {rules: place for place, rules in enumerate(dict.fromkeys(pod.rules for pod in pods))}
        return {
            "rule_lists": [
                [
                    [rule.family, rule.destinations.spans, rule.ports, rule.verdict, rule.policy]
                    for rule in rules
                ]
                for rules in places
            ],
            "pods": [
                [str(pod.address), view.attachments[str(pod.address)][0], places[pod.rules]] for pod in pods
            ],
            "policies": {
                key: [route.exits, route.allowed_hosts, route.source] for key, route in plan.relayed.items()
            },
            "marks": [
                [source, [plan.marks.of(slots[family]) if family in slots else 0 for family in FAMILIES]]
                for source, slots in plan.sources.items()
            ],
        }

    def reports(self) -> tuple[ExitReport, ...]:
        """What we check for the cluster, and what only our own traffic has shown."""
        found, down, now = [], set(), monotonic()
        for name, exit in self._exits.items():
            paths = [path for path in self._child.state.get("health", ()) if path[0] == name]
            failures = [
                Finding(_REASONS.get(reason, "Failing"), message)
                for _, _, up, reason, message in paths
                if up is False
            ]
            fault = self._faults.get(name) or next(iter(failures), None)
            if fault and name not in self._watched:
                down.add(name)
                ready = exit.status.condition("Ready")
                known = ready is not None and (ready.status == "False" or ready.reason == "PartlyFailing")
                due = self._complain_at.setdefault(name, now + random.uniform(0, self._reticence))
                if now >= due and not known:
                    self._complained.add(name)
            if (name in self._watched and (paths or fault)) or (fault and name in self._complained):
                passing = any(path[2] for path in paths)
                reason, message = (fault.reason, fault.message) if fault else ("", "")
                found.append(
                    ExitReport(
                        name=name, version=exit.version, passing=passing, reason=reason, message=message
                    )
                )
        self._complain_at = {name: due for name, due in self._complain_at.items() if name in down}
        self._complained &= down
        return tuple(found)

    @property
    def has_more_to_say(self) -> bool:
        return bool(self._complain_at.keys() - self._complained)

    async def metrics(self) -> str:
        if self._child.state:
            self._serial += 1
            self._child.order("scrape", {"scrape": True, "serial": self._serial})
            await self._until_obeyed()
        return str(self._child.state.get("metrics", ""))

    async def drain(self) -> None:
        self._child.stop()
        await self._child.ended()
