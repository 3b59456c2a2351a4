"""Lets the gateway's leg through a FORWARD chain of iptables-nft.

An accept in our own table cannot overrule a drop in that one. The rules are written with iptables-nft,
because native rules in its tables crash other programs that read them.
"""

from collections.abc import Mapping

from agent.kernel import tunnel
from agent.kernel.commands import run

_COMMANDS = {4: "iptables-nft", 6: "ip6tables-nft"}
_OURS = (f"-i {tunnel.NAME} -j ACCEPT", f"-o {tunnel.NAME} -j ACCEPT")


def ensure_accept(wanted: Mapping[int, tuple[str, ...]]) -> bool:
    """Says whether a rule was missing."""
    missing = False
    for family, rules in wanted.items():
        policy, *lines = run(_COMMANDS[family], "-S", "FORWARD").splitlines()
        present = [line.removeprefix("-A FORWARD ") for line in lines]
        ours = [rule for rule in present if rule.endswith(_OURS)]
        lets_all_pass = policy.endswith("ACCEPT") and ours == present
        changes = [f"-D FORWARD {rule}" for rule in ours if rule not in rules]
        additions = [f"-A FORWARD {rule}" for rule in rules if rule not in ours and not lets_all_pass]
        if changes or additions:
            run(
                f"{_COMMANDS[family]}-restore",
                "--noflush",
                stdin="\n".join(["*filter", *changes, *additions, "COMMIT\n"]),
            )
        missing = missing or bool(additions)
    return missing
