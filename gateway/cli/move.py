"""egressctl move: asks an address's owner to hand it over, and waits until it has."""

import asyncio
from contextlib import suppress

from gateway.api import core
from gateway.api.addresses import parse_address, record_name
from gateway.api.errors import UserError
from gateway.api.gateway import EgressAddress, Move
from gateway.api.network import EgressNode
from gateway.kube.client import TRANSIENT, ApiError, Client, connect, describe


def move_address(text: str, target: str, timeout: float) -> str:
    try:
        name = record_name(parse_address(text.strip().removesuffix("/32").removesuffix("/128")))
    except ValueError:
        raise UserError(f"{text!r} is not an IP address; `kubectl get egressaddresses` lists them") from None
    try:
        return asyncio.run(_move(name, target, timeout))
    except TRANSIENT as error:
        raise UserError(f"cannot move {text}: {describe(error)}") from error


async def _read(client: Client, name: str) -> EgressAddress:
    try:
        return EgressAddress.model_validate(await client.get(EgressAddress.KIND.path(name=name)))
    except ApiError as error:
        if error.status == 404:
            raise UserError(
                f"there is no EgressAddress {name}; `kubectl get egressaddresses` lists them"
            ) from None
        raise


async def _check_target(client: Client, record: EgressAddress, target: str) -> None:
    address, others = record.address, [node for node in record.spec.nodes if node != record.status.node]
    if not others:
        raise UserError(
            f"no other node can serve {address}; label one for the EgressGateway {record.spec.gateway}"
        )
    if target not in others:
        problem = (
            f"{target} is not a gateway node of {address}" if target else f"{address} has no standby now"
        )
        raise UserError(f"{problem}; --to takes {' or '.join(others)}")
    node = core.parse_node(await client.get(core.NODE.path(name=target)))
    if node.cordoned or not node.ready:
        raise UserError(
            f"{target} is {'cordoned' if node.cordoned else 'not Ready'}, so the address would move off it again"
        )
    ours, theirs = [
        EgressNode.model_validate(await client.get(EgressNode.KIND.path(name=name))).status
        for name in (record.status.node, target)
    ]
    if target in ours.silent:
        raise UserError(f"{record.status.node} gets no heartbeats from {target}; check the agent there")
    if theirs.error or record.spec.gateway in theirs.failing:
        raise UserError(f"{target} cannot serve {address}: {theirs.error or 'its health check fails'}")


async def _move(name: str, target: str, timeout: float) -> str:
    async with connect() as client:
        record, path = await _read(client, name), EgressAddress.KIND.path(name=name)
        address, origin, target = record.address, record.status.node, target or record.status.standby
        if not origin:
            raise UserError(
                f"no node serves {address}, so there is nothing to move; see its policy's conditions"
            )
        if target == origin:
            return f"{address} is already on {target}"
        await _check_target(client, record, target)
        await client.write(
            "PATCH", path, {"spec": {"move": Move(node=target, epoch=record.status.epoch).to_json()}}
        )
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while (await _read(client, name)).status.node != target:
                    await asyncio.sleep(0.05)
                return f"{address} moved from {origin} to {target}"
        await client.write("PATCH", path, {"spec": {"move": None}})
        raise UserError(
            f"{address} was not on {target} after {timeout:g} s, and the request is withdrawn;"
            " check the agents and the controller"
        )
