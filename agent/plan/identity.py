"""Decides which live pod has which address, and on which link. In doubt, none has: the address is held."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from agent.plan.model import Link
from gateway.api.addresses import parse_address
from gateway.api.core import Pod


@dataclass(frozen=True)
class CniResult:
    """What the container runtime wrote down when it attached a pod."""

    uid: str
    addresses: tuple[str, ...]
    mac: str
    host_interfaces: tuple[str, ...]
    written: float


def parse_cni_result(document: Any, written: float) -> CniResult | None:
    try:
        interfaces = document["result"].get("interfaces") or []
        addresses = [parse_address(each["address"].partition("/")[0]) for each in document["result"]["ips"]]
        result = CniResult(
            uid=dict(document["cniArgs"])["K8S_POD_UID"],
            addresses=tuple(str(address) for address in addresses if not address.is_loopback),
            mac=next((each.get("mac", "").lower() for each in interfaces if each.get("sandbox")), ""),
            host_interfaces=tuple(each["name"] for each in interfaces if not each.get("sandbox")),
            written=written,
        )
    except (KeyError, TypeError, ValueError, AttributeError):
        return None
    return result if result.addresses else None


@dataclass(frozen=True)
class Holder:
    pod: str
    # Names one sandbox of one pod. A sandbox keeps the link that it was first seen on.
    sandbox: str
    mac: str = ""


def holders(pods: Mapping[str, Pod], results: Iterable[CniResult]) -> dict[str, list[Holder]]:
    """For each address, the pods that may have it, the likeliest first.

    `results` are those whose host interfaces still exist. They outrank status, which lags both ways.
    """
    found: dict[str, list[Holder]] = {}
    for key, pod in sorted(pods.items(), key=lambda entry: (entry[1].created, entry[0]), reverse=True):
        for address in pod.addresses:
            found.setdefault(address, []).append(Holder(key, f"{pod.uid} {pod.sandbox}"))
    by_uid = {pod.static_uid or pod.uid: key for key, pod in pods.items()}
    for result in sorted(results, key=lambda each: (each.written, each.uid)):
        for address in result.addresses:
            if result.uid in by_uid:
                found[address] = [Holder(by_uid[result.uid], f"{result.uid} {result.written}", result.mac)]
            elif result.host_interfaces:
                # A pod that the API has not told us about yet, or no longer does.
                found[address] = []
    return found


Memory = Mapping[tuple[str, str], Link]


def attach(
    pods: Mapping[str, Pod],
    candidates: Mapping[str, list[Holder]],
    memory: Memory,
    locate: Callable[[str, str], Link | None],
) -> tuple[dict[str, tuple[str, Link]], Memory]:
    """Bind each address to a pod and a link. `locate` takes an address and a MAC, if one is known."""
    attachments: dict[str, tuple[str, Link]] = {}
    live = {uid for pod in pods.values() for uid in (pod.uid, pod.static_uid)}
    remembered = {key: link for key, link in memory.items() if key[1].partition(" ")[0] in live}
    for address, possible in candidates.items():
        for holder in possible:
            link = remembered.get((address, holder.sandbox))
            # With a rival for the address, only the kernel can tell whose link is still there.
            if link is None or len(possible) > 1:
                present = locate(address, holder.mac)
                if present is None or link not in (None, present):
                    continue
                link = remembered[address, holder.sandbox] = present
            attachments[address] = holder.pod, link
            # A status that still shows this address must not claim the next pod's link later.
            remembered.setdefault((address, f"{pods[holder.pod].uid} {pods[holder.pod].sandbox}"), link)
            break
    return attachments, remembered
