from collections import Counter
from dataclasses import replace

from gateway.api.gateway import AddressStatus, Move
from gateway.api.network import NodeStatus
from tests.unit.builders import World, gateway, policy


def world_with(addresses, nodes):
    return obey(
        World(
            gateway(addresses=["203.0.113.0/24"]),
            *(policy(f"a/p{n}", n) for n in range(addresses)),
            nodes=nodes,
        )
    )


def obey(world):
    """What the agents would do."""
    for name, record in world.records.items():
        node = record.spec.move.node if record.spec.move else record.status.node or record.spec.nodes[0]
        if node != record.status.node:
            world.records[name] = record.but(status=AddressStatus(node=node, epoch=record.status.epoch + 1))
    return world.sync()


def load(world):
    return dict(Counter(record.status.node for record in world.records.values()))


def moves(world):
    return [record.spec.move.reason for record in world.sync().records.values() if record.spec.move]


def test_owners_are_even_and_standbys_spread():
    world = world_with(90, 3)
    assert load(world) == {"n1": 30, "n2": 30, "n3": 30}
    standbys = Counter(
        record.spec.nodes[1] for record in world.records.values() if record.spec.nodes[0] == "n1"
    )
    assert min(standbys["n2"], standbys["n3"]) >= 8


def test_a_new_node_gets_its_share_only_once_it_is_steady():
    world = world_with(7, 2)
    world.add_node()
    world.steady = {("default", "n1"), ("default", "n2")}
    assert moves(world) == []
    world.steady.add(("default", "n3"))
    assert moves(world) == ["Rebalanced"] * 2
    assert sorted(load(obey(world)).values()) == [2, 2, 3]
    assert moves(world) == []


def test_an_operators_move_is_not_undone():
    world = world_with(2, 2)
    for name, record in world.records.items():
        world.store(name, record.spec.but(move=Move(node="n1", epoch=record.status.epoch)))
    world.steady = {("default", "n1"), ("default", "n2")}
    assert load(obey(obey(world))) == {"n1": 2}


def test_a_cordoned_node_is_emptied_and_stays_the_last_choice():
    world = world_with(4, 2)
    world.nodes["n1"] = replace(world.nodes["n1"], cordoned=True)
    assert moves(world) == ["NodeCordoned"] * 2
    assert load(obey(world)) == {"n2": 4}
    assert {record.spec.nodes for record in world.records.values()} == {("n2", "n1")}


def test_nothing_moves_when_every_node_is_not_ready_or_the_other_is_unwell():
    world = world_with(4, 2)
    world.nodes = {name: replace(node, ready=False) for name, node in world.nodes.items()}
    assert moves(world) == []
    world.nodes["n2"] = replace(world.nodes["n2"], ready=True)
    world.reports["n2"] = NodeStatus(failing=("default",))
    assert moves(world) == []
