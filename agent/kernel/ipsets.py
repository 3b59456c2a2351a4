"""The ipsets behind the legacy firewall."""

from collections.abc import Iterable, Mapping

from agent.kernel import netlink
from agent.kernel.commands import run
from agent.kernel.iptables_rules import SET_PREFIX

_LIST, _PROTOCOL, _NAME, _FLAGS, _DATA, _ELEMENTS, _HEADERS_ONLY = 0x607, 1, 2, 6, 7, 24, 4
Wanted = Mapping[str, tuple[int, tuple[str, ...]]]


class IpSets:
    def __init__(self) -> None:
        self._socket = netlink.Netlink(netlink.NETFILTER)

    def sizes(self) -> dict[str, int]:
        """Our sets and how many members each has. Cheap enough to poll."""
        query = netlink.attribute(_PROTOCOL, b"\6") + netlink.attribute(
            _FLAGS | 0x4000, _HEADERS_ONLY.to_bytes(4)
        )
        headers = (
            netlink.attributes(body, 4) for body in self._socket.ask(_LIST, netlink.DUMP, bytes(4) + query)
        )
        return {
            name: int.from_bytes(netlink.attributes(header[_DATA])[_ELEMENTS])
            for header in headers
            if (name := header[_NAME].rstrip(b"\0").decode(errors="replace")).startswith(SET_PREFIX)
        }

    def incomplete(self, wanted: Wanted) -> list[str]:
        sizes = self.sizes() if wanted else {}
        return [name for name, (_, members) in wanted.items() if sizes.get(name) != len(members)]

    def fill(self, wanted: Wanted) -> None:
        lines = []
        for name in self.incomplete(wanted):
            family, members = wanted[name]
            kind, spare = (
                f"hash:net family {'inet6' if family == 6 else 'inet'} maxelem 1048576",
                f"{SET_PREFIX}spare{family}",
            )
            lines += [f"create {name} {kind}", f"create {spare} {kind}", f"flush {spare}"]
            lines += [f"add {spare} {member}" for member in members]
            lines += [f"swap {spare} {name}", f"destroy {spare}"]
        self._restore(lines)

    def destroy(self, names: Iterable[str]) -> None:
        self._restore([f"destroy {name}" for name in names])

    def _restore(self, lines: list[str]) -> None:
        if lines:
            run("ipset", "restore", "-exist", stdin="\n".join(lines) + "\n")
