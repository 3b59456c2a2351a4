"""Finds out about the host: its routers, and which firewall it uses, without loading the other."""

from ipaddress import ip_address
from pathlib import Path

from agent.kernel.commands import run
from agent.kernel.routes import Routes
from agent.plan.model import Surroundings

NFTABLES, LEGACY = "nftables", "iptables-legacy"
_HINTS = (":KUBE-IPTABLES-HINT", ":KUBE-KUBELET-CANARY")


def loaded_tables() -> list[tuple[int, str]]:
    lists = {4: Path("/proc/net/ip_tables_names"), 6: Path("/proc/net/ip6_tables_names")}
    return [
        (family, name) for family, path in lists.items() if path.exists() for name in path.read_text().split()
    ]


def choose_firewall(legacy_rules: str, nft_rules: str) -> str:
    """Follow kubelet's hint, else the side with more rules. Takes the output of iptables-save."""
    # Calico keeps moving its own legacy rules ahead of everyone's.
    if ":cali-" in legacy_rules or any(hint in nft_rules for hint in _HINTS):
        return NFTABLES
    if any(hint in legacy_rules for hint in _HINTS):
        return LEGACY

    def foreign(rules: str) -> int:
        return sum(line.startswith("-A") and "EGW-" not in line for line in rules.splitlines())

    return LEGACY if foreign(legacy_rules) > foreign(nft_rules) else NFTABLES


def detect_firewall() -> str:
    return (
        choose_firewall(run("iptables-legacy-save"), run("iptables-nft-save"))
        if loaded_tables()
        else NFTABLES
    )


def survey(routes: Routes) -> Surroundings:
    switch = Path("/proc/sys/net/ipv6/conf/default/disable_ipv6")
    routers = (ip_address(router) for _, router in routes.next_hops())
    return Surroundings(
        ipv6=switch.exists() and switch.read_text().strip() == "0",
        routers=tuple(sorted({str(router) for router in routers if not router.is_link_local})),
    )
