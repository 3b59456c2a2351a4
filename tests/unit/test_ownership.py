"""Drives the ownership state machine through stories and through seeded histories."""

import os
from dataclasses import replace

import pytest

from agent.failover.ownership import Duty, Move, Ownership
from agent.failover.reports import Cause
from tests.unit.simulation import Simulation

# docs/failover.md states this bound.
SETTLES_WITHIN = 8.0
HISTORIES = int(os.environ.get("HISTORIES", 2000))
BATCHES = 20


def test_each_address_starts_on_its_first_choice():
    simulation = Simulation(0, gateways=3, addresses=3).run(0.3)
    assert [simulation.owners(address) for address in range(3)] == [[1], [2], [3]]


@pytest.mark.parametrize("seed", range(20))
def test_each_loss_in_a_row_is_made_good_within_the_missed_heartbeats(seed):
    simulation = Simulation(seed, gateways=4, workers=2, addresses=1).run(2)
    for node in (1, 2, 3):
        simulation.run(simulation.chance.uniform(0.1, 1)).kill(node)
        assert simulation.run(0.065).owners(0) == [node + 1]
        assert simulation.machines[5].owners == {0: node + 1}


def test_a_recovered_gateway_takes_nothing_back():
    simulation = Simulation(0, addresses=1).run(1)
    simulation.kill(1)
    simulation.run(1).start(1)
    assert simulation.run(10).owners(0) == [2]


@pytest.mark.parametrize("seconds", [0.07, 0.1, 0.3, 1.5, 5])
def test_a_standby_that_was_paused_or_unplugged_takes_nothing(seconds):
    simulation = Simulation(0, addresses=1).run(2)
    simulation.paused_until[2] = simulation.now + seconds
    simulation.run(seconds + 2).unplugged.add(2)
    simulation.run(seconds).unplugged.clear()
    assert len(simulation.run(3).history) == 1


def test_nothing_moves_when_the_whole_machine_is_paused():
    simulation = Simulation(0).run(2)
    simulation.paused_until = dict.fromkeys(simulation.everyone, simulation.now + 2)
    assert len(simulation.run(5).history) == 2


def test_an_unplugged_owner_lets_go():
    simulation = Simulation(0, addresses=1).run(1)
    simulation.unplugged.add(1)
    assert simulation.run(1.2).owners(0) == [2]


def test_a_planned_move_waits_for_the_copy_and_happens_once():
    simulation = Simulation(0, gateways=3, addresses=1).run(1)
    duties = {0: replace(simulation.duties[0], generation=2, move=Move(3, 1, Cause.Requested))}
    for node in simulation.everyone:
        simulation.deliver(node, lambda machine: machine.configure(duties, simulation.everyone))
    assert simulation.run(3).owners(0) == [1]
    simulation.deliver(1, lambda machine: machine.set_copied([(0, 3)]))
    assert simulation.run(0.01).owners(0) == [3]
    simulation.kill(3)
    simulation.run(1).start(3)
    assert simulation.run(10).owners(0) == [1]


def test_a_failing_owner_hands_over_only_to_a_node_that_passes():
    simulation = Simulation(0, addresses=1).run(1)
    simulation.failing = {1, 2}
    assert simulation.run(5).owners(0) == [1]
    simulation.failing = {1}
    assert simulation.run(2).history[-1][1:] == (2, 0, "HealthCheckFailed")


def disturb(simulation):
    chance = simulation.chance
    node, other = chance.sample(sorted(simulation.everyone), 2)
    match chance.randrange(11):
        case 0:
            simulation.kill(node)
        case 1:
            simulation.start(node)
        case 2:
            simulation.paused_until[node] = simulation.now + chance.choice([0.1, 0.4, 1.5])
        case 3:
            simulation.blocked ^= {(node, other)}
        case 4:
            simulation.blocked |= {
                pair
                for peer in chance.choice([[other], simulation.everyone])
                for pair in ((node, peer), (peer, node))
            }
        case 5:
            simulation.unplugged ^= {node}
        case 6:
            simulation.failing ^= {node}
        case 7:
            simulation.loss, simulation.delay = chance.choice([0, 0.1, 0.6]), chance.choice([0.001, 0.1, 0.5])
        case 8:
            simulation.blocked.clear()
        case 9 | 10:
            # The controller asks for a move or ranks afresh, and each node hears of it in its own time.
            address, duty = chance.choice(list(simulation.duties.items()))
            ranking = tuple(chance.sample(duty.ranking, len(duty.ranking)))
            move = Move(ranking[0], chance.randint(1, 4), Cause.Requested)
            simulation.duties[address] = replace(
                duty, ranking=ranking, generation=duty.generation + 1, move=move
            )
            for each in simulation.everyone:
                simulation.at(chance.uniform(0, 1), simulation.deliver, each, simulation.configure)


@pytest.mark.parametrize("batch", range(BATCHES))
def test_one_healthy_owner_emerges_from_any_history(batch):
    for seed in range(batch, HISTORIES, BATCHES):
        # A longer interval than the default: the same logic, in fewer steps.
        simulation = Simulation(seed, gateways=2 + seed % 3, workers=seed // 3 % 3, interval=0.1)
        simulation.copies = True
        for _ in range(simulation.chance.randint(2, 9)):
            disturb(simulation.run(simulation.chance.expovariate(2)))
        # Loss and delay end. Dead and unplugged nodes stay so, and in half of the histories partitions do.
        simulation.loss, simulation.delay = 0, 0.001
        if seed % 2:
            simulation.blocked.clear()
        simulation.run(max(0, max(simulation.paused_until.values()) - simulation.now) + SETTLES_WITHIN)
        settled = len(simulation.history)
        able = {node for node in simulation.gateways if node in simulation.machines} - simulation.unplugged
        for address in simulation.duties:
            owners = simulation.owners(address)
            assert len(owners) == min(len(able), 1) and set(owners) <= able, (seed, simulation.history)
            if owners and not simulation.blocked:
                assert owners[0] not in simulation.failing or able <= simulation.failing, seed
                for node in simulation.machines.keys() - simulation.unplugged:
                    assert simulation.machines[node].owners[address] == owners[0], seed
        assert len(simulation.run(2).history) == settled, (seed, simulation.history)


def test_telling_thousands_of_nodes_is_spread_between_heartbeats():
    machine = Ownership(1, 0)
    machine.configure({0: Duty((1, 2))}, set(range(1, 5001)))
    turns = [machine.step(number / 5000)[0] for number in range(200)]
    assert max(map(len, turns)) < 100
    assert set().union(*turns) == set(range(2, 5001))


@pytest.mark.parametrize("seed", range(10))
def test_the_end_of_a_partition_moves_nothing(seed):
    simulation = Simulation(seed, addresses=1).run(1)
    simulation.blocked = {pair for node in (2, 3) for pair in ((1, node), (node, 1))}
    assert simulation.run(4 + seed / 10).owners(0) == [2]
    simulation.blocked.clear()
    assert len(simulation.run(5).history) == 2
