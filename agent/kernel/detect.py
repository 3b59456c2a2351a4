"""Tells which firewall the host uses, without loading the other."""

from pathlib import Path

from agent.kernel.commands import run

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
