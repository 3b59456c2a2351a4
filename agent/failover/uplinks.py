"""The links that egress addresses live on: announcing, carrier, and probing the next hop."""

import select
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from ipaddress import ip_address

from agent.failover.neighbours import ARP, BEACON, BROADCAST, IPV6, Link
from agent.kernel.routes import Routes

# Seconds from one announcement to the next. The last gap repeats.
_ANNOUNCEMENT_GAPS = (0.02, 0.08, 0.2, 0.7, 1.0, 2.0, 10.0)
_FRAMES_PER_TURN = 64


class Poller:
    """epoll, with a handler per socket."""

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._handlers: dict[int, Callable[[], None]] = {}

    def watch(self, descriptor: int, handler: Callable[[], None]) -> None:
        self._epoll.register(descriptor, select.EPOLLIN)
        self._handlers[descriptor] = handler

    def wait(self, seconds: float) -> list[Callable[[], None]]:
        return [self._handlers[descriptor] for descriptor, _ in self._epoll.poll(seconds, 16)]


class Uplinks:
    def __init__(
        self,
        poller: Poller,
        routes: Routes,
        on_beacon: Callable[[bytes], None],
        on_next_hop: Callable[[], None],
    ) -> None:
        self._poller, self._routes = poller, routes
        self._on_beacon, self._on_next_hop = on_beacon, on_next_hop
        self._links: dict[int, Link] = {}
        self._link_of: dict[bytes, Link] = {}
        self._with_carrier: set[int] = set()
        # The link, the router's address, and ours beside it.
        self._next_hop: tuple[Link, bytes, bytes] | None = None
        self._next_hop_mac = BROADCAST
        # For each owned address: when to announce it next, and how often we have.
        self._announcements: dict[bytes, tuple[float, int]] = {}
        self.next_announcement = float("inf")

    def _watch(self, link: Link, protocol: int) -> None:
        self._poller.watch(link.sockets[protocol].fileno(), partial(self._receive, link, protocol))

    def _link(self, index: int) -> Link | None:
        device = self._routes.device(index)
        if device is None or len(device.mac) != 6:
            if index in self._links:
                self._links.pop(index).close()
            return None
        link = self._links.get(index) or self._links.setdefault(
            index, Link(index, device.name, device.mac, self._watch)
        )
        link.name, link.mac = device.name, device.mac
        (self._with_carrier.add if device.has_carrier else self._with_carrier.discard)(index)
        return link

    def survey(self, addresses: list[bytes]) -> None:
        """Find each address's link. A link that has lost its routes with its carrier keeps its addresses."""
        hops = self._routes.next_hops() if addresses else []
        hop = next((each for each in hops if len(each[1]) == 4), None)
        indexes = {}
        for address in addresses:
            towards, before = self._routes.towards(str(ip_address(address))), self._link_of.get(address)
            indexes[address] = towards[0] if towards else before.index if before else hop[0] if hop else 0
        links = {
            index: self._link(index) for index in {*indexes.values(), *self._links, *(hop[:1] if hop else ())}
        }
        self._link_of = {address: link for address, index in indexes.items() if (link := links[index])}
        for address, link in self._link_of.items():
            with suppress(OSError):
                for protocol in (ARP if len(address) == 4 else IPV6, BEACON):
                    link.listen(protocol)
        self._next_hop = None
        if hop and (link := links[hop[0]]):
            own = (
                address
                for address, index in self._routes.own_addresses().items()
                if index == hop[0] and len(address) == 4
            )
            self._next_hop = link, hop[1], next(own, bytes(4))

    def uses(self, device: int) -> bool:
        return device in self._links

    def has_carrier(self, address: bytes) -> bool:
        return address in self._link_of and self._link_of[address].index in self._with_carrier

    def probe_next_hop(self) -> None:
        if self._next_hop is None:
            # Nobody to ask, so carrier is all the evidence that there can be.
            if self._with_carrier:
                self._on_next_hop()
            return
        link, router, own = self._next_hop
        # Once by unicast; if that goes unanswered, the router may have another MAC now.
        link.ask_for(router, own, self._next_hop_mac)
        self._next_hop_mac = BROADCAST

    def own(self, addresses: set[bytes], now: float) -> None:
        for link in self._links.values():
            link.answer_for({address for address in addresses if self._link_of.get(address) is link})
        self._announcements = {address: self._announcements.get(address, (now, 0)) for address in addresses}
        self.announce(now)

    def announce(self, now: float) -> None:
        for address, (due, count) in self._announcements.items():
            if due <= now:
                if address in self._link_of:
                    self._link_of[address].announce(address)
                gap = _ANNOUNCEMENT_GAPS[min(count, len(_ANNOUNCEMENT_GAPS) - 1)]
                self._announcements[address] = now + gap, count + 1
        self.next_announcement = min((due for due, _ in self._announcements.values()), default=float("inf"))

    def insist(self, address: bytes) -> None:
        """Another host has spoken for an address of ours, and the router may have believed it."""
        if self._announcements.get(address, (0, 0))[1] > 3:
            self._announcements[address], self.next_announcement = (0.0, 0), 0.0

    def send_beacons(self, frames: Callable[[list[bytes]], list[bytes]]) -> None:
        for link in self._links.values():
            for frame in frames(list(link.addresses)):
                link.send(BEACON, BROADCAST, frame)

    def _receive(self, link: Link, protocol: int) -> None:
        for _ in range(_FRAMES_PER_TURN):
            try:
                packet, (_, _, kind, _, sender) = link.sockets[protocol].recvfrom(2048)
            except OSError:
                return
            if kind in (socket.PACKET_OUTGOING, socket.PACKET_OTHERHOST):
                continue
            if protocol == BEACON:
                self._on_beacon(packet)
            elif protocol == IPV6:
                self.insist(link.handle_ndp(packet, sender))
            else:
                address, mac = link.handle_arp(packet)
                self.insist(address)
                if self._next_hop and self._next_hop[:2] == (link, address) and kind == socket.PACKET_HOST:
                    self._next_hop_mac = mac
                    self._on_next_hop()
