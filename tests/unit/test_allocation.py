import random

import pytest

from gateway.api.network import NodeStatus
from gateway.api.policy import PolicyStatus
from gateway.controller.pools import check_pools
from tests.unit.builders import World, gateway, policy

TWO = ["203.0.113.10-203.0.113.11"]


def test_a_waiting_policy_takes_nothing_whatever_its_name_or_age():
    world = World(gateway(addresses=TWO), policy("b/y", 5), policy("c/z", 6))
    world.put(policy("a/first", 1))
    assert [world.outcome(key) for key in ("b/y", "c/z", "a/first")] == [
        "203.0.113.10",
        "203.0.113.11",
        "PoolExhausted",
    ]


def test_a_request_beats_an_older_policy_without_one():
    world = World(gateway(addresses=TWO), policy("a/old", 1), policy("b/new", 2, egressIP="203.0.113.10"))
    assert [world.outcome("a/old"), world.outcome("b/new")] == ["203.0.113.11", "203.0.113.10"]


def test_an_address_is_shared_inside_a_namespace_only():
    keys = ["a/one", "a/two", "b/three", "cluster-wide"]
    world = World(gateway(), *(policy(key, age, egressIP="203.0.113.12") for age, key in enumerate(keys)))
    assert [world.outcome(key) for key in keys] == ["203.0.113.12"] * 2 + ["AddressTaken"] * 2


def test_a_retained_address_returns_to_its_policy_and_never_goes_to_another_namespace():
    world = World(gateway(addresses=TWO), policy("a/one", 1), policy("a/two", 2))
    world.drop("a/one").drop("a/two").put(policy("b/other"))
    assert world.outcome("b/other") == "PoolExhausted"
    assert world.put(policy("a/two")).outcome("a/two") == "203.0.113.11"
    assert world.put(policy("a/renamed")).outcome("a/renamed") == "203.0.113.10"


def test_a_cluster_policys_retained_address_passes_to_another_only_by_request():
    world = World(gateway(addresses=["203.0.113.10"]), policy("old")).drop("old")
    assert world.put(policy("new")).outcome("new") == "PoolExhausted"
    assert world.put(policy("new", egressIP="203.0.113.10")).outcome("new") == "203.0.113.10"


def test_reclaim_delete_frees_an_address_but_not_over_a_typo():
    world = World(gateway(reclaimPolicy="Delete"), policy("a/p", egressIP="203.0.113.15"))
    for typo in ({"egressIP": "203.0.13.15"}, {"gateway": "defualt"}):
        assert list(world.put(policy("a/p", **typo)).sync().records) == ["203.0.113.15"]
    assert world.put(policy("a/p")).outcome("a/p") == "203.0.113.15"
    assert world.drop("a/p").records == {}


def test_a_reservation_holds_whoever_comes_first():
    world = World(gateway(addresses=TWO, reservations=[{"address": "203.0.113.10", "namespace": "c"}]))
    world.put(
        policy("a/asks", 1, egressIP="203.0.113.10"),
        policy("a/any", 2),
        policy("b/any", 3),
        policy("wide", 4),
    )
    assert [world.outcome(key) for key in world.policies] == [
        "AddressReserved",
        "203.0.113.11",
        "PoolExhausted",
        "PoolExhausted",
    ]
    assert world.put(policy("c/any", 5)).outcome("c/any") == "203.0.113.10"


def test_a_quota_counts_retained_addresses_and_takes_none_away():
    world = World(gateway(maxAddressesPerNamespace=2), *(policy(f"a/p{n}", n) for n in range(3)))
    assert world.outcome("a/p2") == "QuotaExceeded"
    assert world.put(gateway(maxAddressesPerNamespace=1)).outcome("a/p1") == "203.0.113.11"
    assert world.drop("a/p0").outcome("a/p2") == "203.0.113.10"


@pytest.mark.parametrize("selector", [None, {"matchLabels": {"name": "b"}}])
def test_a_namespace_must_be_admitted_and_keeps_its_address_while_it_is_not(selector):
    world = World(gateway(), policy("a/p"), policy("wide", 1)).put(gateway(namespaceSelector=selector))
    assert [world.outcome("a/p"), world.outcome("wide")] == ["NamespaceNotAllowed", "203.0.113.11"]
    assert world.records["203.0.113.10"].spec.policies == ()
    assert world.put(gateway()).outcome("a/p") == "203.0.113.10"


def test_an_address_taken_out_of_the_pool_is_not_swapped_for_another():
    world = World(gateway(), policy("a/p")).put(gateway(addresses=["203.0.113.11"]))
    assert world.sync().outcome("a/p") == "AddressOutsidePool"


def test_an_address_follows_its_pool_to_another_gateway():
    world = World(gateway(), policy("a/p"))
    world.put(gateway(addresses=[]), gateway("new", 1), policy("a/p", gateway="new"))
    assert world.outcome("a/p") == "203.0.113.10"
    assert world.records["203.0.113.10"].spec.gateway == "new"


def test_a_restored_status_brings_the_address_back():
    restored = policy("a/p", 9).but(status=PolicyStatus(addresses=("203.0.113.10",)))
    assert World(gateway(), policy("b/older", 1), restored).outcome("a/p") == "203.0.113.10"


def test_families_follow_the_pool_the_destinations_and_the_request():
    world = World(gateway(addresses=["2001:db8::/64", "203.0.113.0/24"]))
    assert world.put(policy("a/both")).outcome("a/both") == "203.0.113.1 2001:db8::1"
    assert world.put(policy("a/v4", destinationCIDRs=["198.51.100.0/24"])).outcome("a/v4") == "203.0.113.2"
    assert world.put(policy("a/asks", egressIP="2001:DB8:0:0::FF")).outcome("a/asks") == "2001:db8::ff"
    wrong = policy("a/wrong", egressIP="203.0.113.9", destinationCIDRs=["::/0"])
    assert world.put(wrong).outcome("a/wrong") == "WrongAddressFamily"


@pytest.mark.parametrize(
    ("entry", "reason", "says"),
    [
        ("203.0.113.39-203.0.113.30", "InvalidPool", "reversed"),
        ("192.0.2.0/28", "PoolOverlap", "node addresses at 192.0.2.1"),
        ("10.244.1.9", "PoolOverlap", "the pod network"),
        ("203.0.113.20-203.0.113.25", "PoolOverlap", "the pool of the EgressGateway default"),
        ("169.254.0.0/24", "PoolOverlap", "cannot be routed"),
    ],
)
def test_a_faulty_entry_is_named_and_stops_nothing_else(entry, reason, says):
    world = World(gateway(), gateway("second", 1, addresses=[entry, "203.0.113.50"]))
    world.put(policy("a/p", 1, gateway="second"), policy("a/q", 2, gateway="second"), policy("a/r", 3))
    assert [world.outcome(key) for key in world.policies] == ["203.0.113.50", reason, "203.0.113.10"]
    assert says in check_pools(world.cluster())["second"].faults[0][1].message


def test_an_index_is_not_reused_while_a_node_reports_it_and_duplicates_are_mended():
    world = World(gateway(reclaimPolicy="Delete"), policy("a/p"))
    world.reports["n1"] = NodeStatus(indexes=(1, 4095))
    world.drop("a/p").put(policy("b/p"), policy("c/p", 1))
    assert [record.spec.index for record in world.records.values()] == [2, 3]
    world.store("203.0.113.11", world.records["203.0.113.11"].spec.but(index=2))
    assert [record.spec.index for record in world.sync().records.values()] == [2, 3]


@pytest.mark.parametrize("seed", range(60))
def test_no_address_is_granted_twice_or_changes_by_itself(seed):
    """Random edits, with a controller that is interrupted between any two writes."""
    chance = random.Random(seed)
    pool = [f"203.0.113.{n}" for n in range(10, 15)]
    world = World(gateway(addresses=pool))
    first_holder, had = {}, {}
    for step in range(80):
        key = chance.choice(["a/", "b/", "c/", ""]) + chance.choice("pqr")
        match chance.randrange(6):
            case 0 | 1 | 2:
                world.policies[key] = policy(
                    key, step, **chance.choice([{}, {}, {"egressIP": chance.choice(pool)}])
                )
                had.pop(key, None)
            case 3:
                world.policies.pop(key, None)
                had.pop(key, None)
            case 4:
                selector = chance.choice([{}, {}, {"matchLabels": {"name": "a"}}])
                quota = chance.choice([None, 1, 2])
                world.gateways["default"] = gateway(
                    addresses=pool, namespaceSelector=selector, maxAddressesPerNamespace=quota
                )
        specs = world.decide()
        assert specs.keys() >= world.records.keys()
        for name, spec in specs.items():
            if chance.random() < 0.8:
                world.store(name, spec)
                assert first_holder.setdefault(name, spec.namespace) == spec.namespace
        for key, (address,) in world.allocation.granted.items():
            assert specs[str(address)].namespace == key.rpartition("/")[0]
            if all(
                name in world.records and world.records[name].spec == spec for name, spec in specs.items()
            ):
                had.setdefault(key, address)
            assert had.get(key, address) == address
    settled = world.sync().sync().decide()
    assert settled == {name: record.spec for name, record in world.records.items()}
    assert len({spec.index for spec in settled.values()}) == len(settled)
