"""The tunnel device: VXLAN-GPE in external mode, so a route names the far end and no MAC is needed."""

import errno
import socket
from typing import Any

from pyroute2.iproute.linux import AsyncIPRoute
from pyroute2.netlink.exceptions import NetlinkError

from agent.kernel import netlink
from agent.kernel.netlink import KernelError

NAME = "egw0"
# Outer IPv4, UDP and VXLAN headers.
_OVERHEAD = 36
# rp_filter needs an address on the device. A global one could be taken for the node's.
_ADDRESS = "169.254.147.89"
_SCOPE_LINK, _UP = 253, 1
# Numbers of net.ipv4.conf.*, which a container can set only over netlink.
_FORWARDING, _RP_FILTER, _ACCEPT_LOCAL = 1, 8, 23
_SETTINGS = {"forwarding": (_FORWARDING, 1), "rp_filter": (_RP_FILTER, 2), "accept_local": (_ACCEPT_LOCAL, 1)}


async def _find(api: AsyncIPRoute) -> Any:
    try:
        (link,) = await api.link("get", ifname=NAME)
    except NetlinkError as error:
        if error.code != errno.ENODEV:
            raise
        return None
    return link


async def remove(api: AsyncIPRoute) -> None:
    if link := await _find(api):
        await api.link("del", index=link["index"])


async def ensure(api: AsyncIPRoute, port: int, mtu: int) -> tuple[int, bool]:
    """The device's index, and whether anything had to be written."""
    link = await _find(api)
    if link is not None and link.get(("linkinfo", "data", "vxlan_port")) != port:
        await remove(api)
        link = None
    try:
        if link is None:
            await api.link(
                "add",
                ifname=NAME,
                kind="vxlan",
                vxlan_port=port,
                vxlan_collect_metadata=1,
                vxlan_gpe=True,
                vxlan_learning=0,
            )
            link = await _find(api)
        return link["index"], await _configure(api, link, mtu)
    except NetlinkError as error:
        hints = {
            errno.EADDRINUSE: f"UDP port {port} is taken; set spec.tunnelPort of the EgressNetwork",
            errno.EOPNOTSUPP: "the kernel lacks the vxlan module",
            errno.EPERM: "the agent needs the capability NET_ADMIN",
        }
        raise KernelError(f"cannot set up the tunnel: {hints.get(error.code, error)}") from error


async def _configure(api: AsyncIPRoute, link: Any, mtu: int) -> bool:
    index = link["index"]
    settings = link.get(("af_spec", "af_inet"))
    wrong = [setting for name, setting in _SETTINGS.items() if settings[name] != setting[1]]
    down = link.get("mtu") != mtu or not link["flags"] & _UP
    bare = not [each async for each in await api.addr("dump", index=index, address=_ADDRESS)]
    if wrong:
        _set_inet_conf(index, wrong)
    if bare:
        await api.addr("add", index=index, address=_ADDRESS, prefixlen=32, scope=_SCOPE_LINK)
    if down:
        await api.link("set", index=index, mtu=mtu, state="up")
    return bool(wrong or bare or down)


def _set_inet_conf(index: int, settings: list[tuple[int, int]]) -> None:
    # pyroute2 can read IFLA_INET_CONF but not write it.
    set_link, af_spec, inet_conf = 19, 26, 1
    values = (netlink.attribute(key, netlink.u32(value)) for key, value in settings)
    body = netlink.nested(af_spec, netlink.nested(socket.AF_INET, netlink.nested(inet_conf, *values)))
    with netlink.Netlink(netlink.ROUTE) as sock:
        sock.ask(set_link, 0, bytes(4) + netlink.u32(index) + bytes(8) + body)


def segment_size(family: int, underlay_mtu: int) -> int:
    """The largest TCP segment that crosses the underlay without being fragmented."""
    return underlay_mtu - _OVERHEAD - (40 if family == 4 else 60)
