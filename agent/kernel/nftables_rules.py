"""A NodePlan as an nftables table. docs/architecture.md says why each rule sits where it does.

Only addresses and numbers are rendered, never a name that a user chose.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from hashlib import blake2s

from agent.kernel import tunnel
from agent.plan.model import NodePlan
from agent.plan.rules import HOLD, REFUSE, RELAY, Rule
from gateway.api.addresses import FAMILIES, AddressSet

_IP = {4: "ip", 6: "ip6"}


@dataclass
class Ruleset:
    # name -> (hook, rules)
    chains: dict[str, tuple[str, tuple[str, ...]]] = field(default_factory=dict)
    # name -> (type, elements); a map's elements have a value
    sets: dict[str, tuple[str, dict[str, str]]] = field(default_factory=dict)

    def chain(self, name: str, rules: Iterable[str], hook: str = "") -> None:
        self.chains[name] = hook, tuple(rules)


@lru_cache(maxsize=4096)
def rules_name(rules: tuple[Rule, ...]) -> str:
    """Pods with the same rules share a chain."""
    return blake2s(repr(rules).encode(), digest_size=6).hexdigest()


def slot_name(verdict: int) -> str:
    return "relay" if verdict == RELAY else f"slot{verdict}"


def _braced(items: Iterable[object]) -> str:
    return "{ " + ", ".join(map(str, items)) + " }"


def _each_family(addresses: AddressSet, direction: str, rest: str) -> Iterator[str]:
    for family in addresses.families():
        yield f"{_IP[family]} {direction} {_braced(addresses.only(family).cidrs())} {rest}"


@lru_cache(maxsize=1024)
def _decisions(rules: tuple[Rule, ...]) -> tuple[str, ...]:
    lines = []
    for rule in rules:
        verdict = {HOLD: "drop", REFUSE: "goto refuse"}.get(rule.verdict, f"goto {slot_name(rule.verdict)}")
        destinations = f"{_IP[rule.family]} daddr {_braced(rule.destinations.cidrs())}"
        for protocol in dict.fromkeys(ports.protocol for ports in rule.ports):
            ranges = (
                f"{p.first}-{p.last}" if p.last > p.first else p.first
                for p in rule.ports
                if p.protocol == protocol
            )
            lines.append(f"{destinations} {protocol} dport {_braced(ranges)} {verdict}")
        if not rule.ports:
            lines.append(f"{destinations} {verdict}")
    return tuple(lines)


def last_guard(plan: NodePlan, into_tunnel: Iterable[str] = ()) -> Ruleset:
    """Looks at the source address after all NAT. iptables has no hook there, so legacy hosts get this too."""
    table, network = Ruleset(), plan.network
    leaving, entering = [], list(into_tunnel)
    table.sets["peers"] = "ipv4_addr", dict.fromkeys((peer.address for peer in plan.peers), "")
    for family, ip in _IP.items():
        transit = network.transit.network(family)
        served = (str(grant.address) for grant in plan.served if grant.address.version == family)
        table.sets[f"served{family}"] = f"ipv{family}_addr", dict.fromkeys(served, "")
        entering += [f"{ip} saddr {transit} accept", f"ct direction reply {ip} daddr {transit} accept"]
        leaving += [
            f"{ip} saddr @served{family} accept",
            f"{ip} saddr {transit} drop",
            f"ct original {ip} saddr {transit} drop",
        ]
    ports = _braced([network.tunnel_port, network.heartbeat_port])
    table.chain("into_tunnel", [*entering, "drop"])
    table.chain(
        "guard",
        [
            f'oifname "{tunnel.PREFIX}*" goto into_tunnel',
            *leaving,
            # The answer to such a packet would be taken for a peer's.
            f"udp sport {ports} ct state new ip daddr @peers drop",
        ],
        "type filter hook postrouting priority 110",
    )
    return table


def render(plan: NodePlan, mtu: int) -> Ruleset:
    mask, keep = plan.marks.mask, ~plan.marks.mask & 0xFFFFFFFF
    clamp = "tcp flags & syn == syn tcp option maxseg size set"
    clamps = (f"meta nfproto ipv{family} {clamp} {tunnel.segment_size(family, mtu)}" for family in FAMILIES)
    # The outer packet inherits the mark, and would be routed back into the tunnel.
    table = last_guard(plan, [f"meta mark set meta mark & {keep:#x}", *clamps])
    _ports(table, plan)
    _classification(table, plan)
    _translation(table, plan)
    _relay(table, plan)

    verdicts = {f"{plan.marks.of(REFUSE):#x}": "goto refuse"}
    for slot in dict.fromkeys(verdict for verdict, _ in plan.translations):
        mark = plan.marks.of(slot)
        route = f"meta mark set meta mark & {keep:#x} | {mark:#x} accept"
        verdicts[f"{mark:#x}"] = f"goto {slot_name(slot)}"
        table.chain(
            slot_name(slot),
            [
                f"ct mark & {mask:#x} == {mark:#x} {route}",
                f"ct status & confirmed == 0 ct mark set ct mark & {keep:#x} | {mark:#x} {route}",
                # Invalid, or tracked with another translation.
                "drop",
            ],
        )
    table.sets["verdicts"] = "mark : verdict", verdicts
    table.chain("resume", [f"ct mark & {mask:#x} vmap @verdicts"])
    table.chain("refuse", ["meta l4proto tcp reject with tcp reset", "reject with icmpx admin-prohibited"])
    table.chain(
        "own_packets",
        [
            f"ct state related ct direction original ct mark & {mask:#x} != {plan.marks.of(REFUSE):#x} goto resume",
            # The relay's connections to exits.
            f'oifname "{tunnel.NAME}" ct direction original meta mark & {mask:#x} vmap @verdicts',
        ],
        "type route hook output priority -150",
    )
    return table


def _ports(table: Ruleset, plan: NodePlan) -> None:
    network, marks = plan.network, plan.marks
    ports = _braced([network.tunnel_port, network.heartbeat_port])
    own = [plan.node.address] if plan.node else []
    table.chain(
        "untrack_in",
        (
            f"udp dport {ports} ip daddr {address} ip saddr @peers fib saddr . iif oif exists notrack"
            for address in own
        ),
        "type filter hook prerouting priority -310",
    )
    table.chain(
        "untrack_out",
        [
            *(f"udp dport {ports} ip saddr {address} ip daddr @peers notrack accept" for address in own),
            # What the sweep sends to a pod.
            f"meta mark == {marks.of(HOLD):#x} notrack meta mark set 0",
        ],
        "type filter hook output priority -310",
    )
    table.chain(
        "to_our_ports",
        [
            "ct state untracked ip saddr @peers accept",
            "fib daddr type { local, broadcast, multicast } drop",
            *_each_family(plan.nodes, "daddr", "drop"),
        ],
    )


def _classification(table: Ruleset, plan: NodePlan) -> None:
    network = plan.network
    strangers, lookups = [], []
    for family, ip in _IP.items():
        strangers += [
            f"{ip} saddr {network.transit.network(family)} drop",
            f"{ip} daddr @served{family} drop",
        ]
        lookups += [f"{ip} saddr . iif vmap @pods{family}", f"{ip} saddr . ether saddr vmap @bridged{family}"]
        table.sets[f"pods{family}"] = f"ipv{family}_addr . iface_index : verdict", {}
        table.sets[f"bridged{family}"] = f"ipv{family}_addr . ether_addr : verdict", {}
    for pod in plan.pods:
        _, entries = table.sets[f"{'bridged' if pod.link.mac else 'pods'}{pod.address.version}"]
        verdict = f"goto rules_{rules_name(pod.rules)}" if pod.rules else "accept"
        entries[f"{pod.address} . {pod.link.mac or pod.link.index}"] = verdict
    for rules in plan.rule_lists:
        table.chain(f"rules_{rules_name(rules)}", ["jump spare_the_inside", *_decisions(rules)])
    table.chain("hold", ["jump spare_the_inside", *_decisions(plan.hold)])
    table.chain(
        "spare_the_inside",
        [
            *_each_family(plan.inside, "daddr", "accept"),
            "fib daddr type { local, broadcast, anycast } accept",
        ],
    )
    table.chain("classify", [*strangers, *lookups, *_each_family(plan.pod_ranges, "saddr", "goto hold")])
    table.chain(
        "steer",
        [
            f"udp dport {_braced([network.tunnel_port, network.heartbeat_port])} jump to_our_ports",
            "ct direction reply accept",
            f'iifname "{tunnel.PREFIX}*" accept',
            "tcp flags & syn == 0 ct state established goto resume",
            "ct state related meta l4proto { icmp, icmpv6 } goto resume",
            "goto classify",
        ],
        "type filter hook prerouting priority -90",
    )


def _translation(table: Ruleset, plan: NodePlan) -> None:
    transit, rules = plan.network.transit, []
    for family, ip in _IP.items():
        table.sets[f"transit{family}"] = (
            f"mark : ipv{family}_addr",
            {
                f"{plan.marks.of(verdict):#x}": str(address)
                for (verdict, of), address in plan.translations.items()
                if of == family
            },
        )
        table.sets[f"egress{family}"] = (
            f"ipv{family}_addr : ipv{family}_addr",
            {
                str(transit.address(family, 0, grant.index)): str(grant.address)
                for grant in plan.served
                if grant.address.version == family
            },
        )
        rules += [
            f"snat {ip} to {ip} saddr & {transit.index_mask(family)} map @egress{family}",
            f"meta nfproto ipv{family} snat {ip} to ct mark & {plan.marks.mask:#x} map @transit{family}",
        ]
    table.chain("translate", rules, "type nat hook postrouting priority 99")


def _relay(table: Ruleset, plan: NodePlan) -> None:
    redirects, waits = [], []
    for (verdict, family), source in plan.translations.items():
        if verdict == RELAY:
            ip, address = _IP[family], plan.relay_address(family)
            arriving = f'iifname "{tunnel.HAIRPIN[1]}" {ip} saddr {source} meta l4proto tcp'
            redirects.append(f"{arriving} dnat {ip} to {plan.relay_endpoint(family)}")
            # With no listener a SYN would be refused. Dropped, it comes again once the next relay is there.
            connecting = f"{ip} daddr {address} tcp flags & syn == syn"
            waits += [f"{connecting} socket transparent 1 accept", f"{connecting} drop"]
    if redirects:
        table.chain("to_the_relay", redirects, "type nat hook prerouting priority -101")
        table.chain("await_the_relay", waits, "type filter hook input priority -150")
