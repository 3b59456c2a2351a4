"""Copies of a gateway's NAT entries: their form on the wire, and how a standby takes them in."""

import errno
import struct
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from agent.kernel import conntrack, netlink
from agent.kernel.conntrack import Flow, Key, Request
from gateway.api.transit import address_index

# The owner's entries are refreshed by traffic, which a copy never sees. Each full copy renews them, but
# after a takeover an idle TCP flow has only this to live on: the kernel's own default.
_SECONDS = {conntrack.TCP: 5 * 86400, conntrack.UDP: 300}
# A flow and its translated port. Port 0 means that the flow has ended.
Change = tuple[Key, int]
_LAYOUTS = {4: struct.Struct("!BB4s4sHHH"), 16: struct.Struct("!BB16s16sHHH")}


def encode(changes: Iterable[Change]) -> bytes:
    return b"".join(_LAYOUTS[len(key.source)].pack(len(key.source), *key, port) for key, port in changes)


def decode(data: bytes) -> Iterator[Change]:
    offset = 0
    while offset < len(data):
        layout = _LAYOUTS[data[offset]]
        fields = layout.unpack_from(data, offset)
        yield Key._make(fields[1:6]), fields[6]
        offset += layout.size


@dataclass(frozen=True)
class Scope:
    """What this node serves."""

    # The first and last transit address, by address length.
    transit: Mapping[int, tuple[bytes, bytes]] = field(default_factory=dict)
    addresses: Mapping[int, bytes] = field(default_factory=dict)
    owned: frozenset[int] = frozenset()
    lingering: frozenset[int] = frozenset()

    def index_of(self, flow: Flow) -> int:
        """The index of the address that a flow leaves by; 0 if it is none of ours to copy."""
        first, last = self.transit[len(flow.source)]
        if first <= flow.source <= last and flow.protocol in _SECONDS:
            index = address_index(flow.source)
            return index if self.addresses.get(index) == flow.translated else 0
        return 0

    def open_flows(self, indexes: Container[int]) -> Iterator[list[Change]]:
        with netlink.Netlink(netlink.NETFILTER) as sock:
            for page in conntrack.pages(sock):
                ours = (flow for flow in page if self.index_of(flow) in indexes)
                yield [
                    (flow.key, flow.translated_port)
                    for flow in ours
                    if flow.tcp_state < conntrack.TCP_TIME_WAIT
                ]


class Intake:
    """Applies one owner's stream to this node's table."""

    def __init__(self) -> None:
        self._socket = netlink.Netlink(netlink.NETFILTER)
        # During a full copy: our entries that it has not confirmed yet.
        self._unconfirmed: dict[Key, int] = {}

    def close(self) -> None:
        self._socket.close()

    def begin(self, scope: Scope, indexes: Container[int]) -> None:
        self._unconfirmed = {key: port for page in scope.open_flows(indexes) for key, port in page}

    def finish(self, scope: Scope) -> None:
        # What we have just handed over may be newer than the owner's table.
        held = scope.owned | scope.lingering
        self._socket.tell(
            [conntrack.deletion(key) for key in self._unconfirmed if address_index(key.source) not in held]
        )
        self._unconfirmed = {}

    def apply(self, scope: Scope, changes: Iterable[Change]) -> int:
        """Returns how many entries could not be written."""
        requests: list[Request] = []
        created: dict[int, tuple[Key, bytes, int]] = {}
        for key, port in changes:
            index = address_index(key.source)
            address = scope.addresses.get(index)
            if not port:
                if index not in scope.owned:
                    requests.append(conntrack.deletion(key))
            elif address and len(address) == len(key.source):
                if self._unconfirmed.pop(key, None) == port:
                    requests.append(conntrack.renewal(key, _SECONDS[key.protocol]))
                else:
                    created[len(requests)] = key, address, port
                    requests.append(conntrack.creation(key, address, port, _SECONDS[key.protocol]))
        failures = {place: code for place, code in self._socket.tell(requests).items() if place in created}
        # An older entry is in the way, by either direction. An owner's own entries are the truth, though.
        retries: list[Request] = []
        for place, code in failures.items():
            key, address, port = created[place]
            if code == errno.EEXIST and address_index(key.source) not in scope.owned:
                reply = key._replace(source=address, source_port=port).reversed()
                retries += [conntrack.deletion(key), conntrack.deletion(reply), requests[place]]
        failed_again = sum(place % 3 == 2 for place in self._socket.tell(retries))
        return failed_again + sum(code != errno.EEXIST for code in failures.values())
