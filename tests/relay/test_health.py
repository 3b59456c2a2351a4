"""The exit-health state machine, on a made-up clock."""

from math import inf
from random import Random

import pytest

from agent.relay.exits import Checks
from agent.relay.health import ExitHealth
from agent.relay.hosts import Endpoint
from agent.relay.reasons import DIAL_REASONS, Failure, Reason

WITH_TARGETS = Checks((Endpoint("check.test", 443),))
NO_TARGETS = Checks()
MAY_BE_THE_DESTINATION = [
    Reason.FORBIDDEN,
    Reason.SERVER_ERROR,
    Reason.SILENT,
    Reason.CLOSED,
    Reason.BAD_REPLY,
]


def failure(reason):
    return Failure(reason, "")


def condemned(checks, reason, watched=False):
    health = ExitHealth(checks, watched=watched, now=0)
    for _ in range(3):
        health.failed(failure(reason), 0)
        health.checked(failure(reason), 0)
    assert health.healthy is False
    return health


@pytest.mark.parametrize("reason", [*sorted(DIAL_REASONS), Reason.AUTH, *MAY_BE_THE_DESTINATION])
def test_checks_name_any_fault_within_ten_seconds(reason):
    health = ExitHealth(WITH_TARGETS, watched=True, now=0)
    health.served(now := 0)
    while health.healthy:
        now = health.next_check + WITH_TARGETS.timeout
        health.checked(failure(reason), now)
    assert now < 10
    assert health.failure.reason is reason


@pytest.mark.parametrize("checks", [WITH_TARGETS, NO_TARGETS])
def test_bad_destinations_never_condemn_and_cause_a_check_a_second_at_most(checks):
    random = Random(1)
    health = ExitHealth(checks, watched=False, now=0)
    made = 0
    for step in range(10_000):
        health.failed(failure(random.choice(MAY_BE_THE_DESTINATION)), now := step / 100)
        if now >= health.next_check:
            health.checked(None, now)
            made += 1
        assert health.takes_its_turn(now)
    assert 50 < made <= 101


def test_traffic_that_cannot_reach_it_condemns_it_unless_some_gets_through():
    health = ExitHealth(WITH_TARGETS, watched=False, now=0)
    for now in range(10):
        health.failed(failure(Reason.REFUSED), now)
        health.failed(failure(Reason.REFUSED), now)
        assert health.healthy is not False
        health.served(now)
    for _ in range(3):
        health.failed(failure(Reason.REFUSED), 10)
    assert not health.takes_its_turn(10)


def test_working_traffic_replaces_checks_and_outweighs_a_dead_target():
    health = ExitHealth(WITH_TARGETS, watched=True, now=0)
    for now in range(100):
        health.checked(failure(Reason.SERVER_ERROR), now)
        assert health.healthy is not False
        health.served(now)
        assert health.next_check == now + WITH_TARGETS.interval


def test_an_unwatched_exit_is_left_alone_and_backed_off_from_until_it_is_wanted():
    assert ExitHealth(WITH_TARGETS, watched=False, now=0).next_check == inf
    health = condemned(WITH_TARGETS, Reason.AUTH)
    for _ in range(10):
        health.checked(failure(Reason.AUTH), now := health.next_check)
    assert health.next_check == now + 60
    assert not health.takes_its_turn(now + 5)
    assert health.next_check == now + 5


def test_a_ping_cannot_clear_a_407_so_traffic_gets_a_trial_each_interval():
    health = condemned(NO_TARGETS, Reason.AUTH)
    health.checked(None, 1)
    assert [now for now in range(10) if health.takes_its_turn(now)] == [3, 6, 9]


def test_a_ping_clears_silence_without_vouching_for_the_exit():
    health = condemned(NO_TARGETS, Reason.SILENT)
    health.checked(None, 1)
    assert health.healthy is None
    assert health.takes_its_turn(1)


def test_with_nothing_healthy_only_slow_failures_are_rationed():
    silent, refusing = condemned(WITH_TARGETS, Reason.SILENT), condemned(WITH_TARGETS, Reason.REFUSED)
    assert [now for now in range(7) if silent.is_last_resort(now)] == [3, 6]
    assert all(refusing.is_last_resort(now) for now in range(7))


def test_our_own_shortages_are_not_held_against_it():
    health = ExitHealth(WITH_TARGETS, watched=True, now=0)
    for now in range(10):
        health.failed(failure(Reason.LOCAL_ERROR), now)
        health.checked(failure(Reason.LOCAL_ERROR), now)
    assert health.healthy is None


@pytest.mark.parametrize("checks", [WITH_TARGETS, NO_TARGETS])
def test_after_any_history_a_condemned_exit_has_a_check_coming(checks):
    random = Random(2)
    reasons = [*sorted(DIAL_REASONS), Reason.AUTH, Reason.LOCAL_ERROR, *MAY_BE_THE_DESTINATION]
    health = ExitHealth(checks, watched=False, now=0)
    for now in range(20_000):
        event = random.choice([health.failed, health.checked])
        if random.random() < 0.85:
            event(failure(random.choice(reasons)), now)
        elif event == health.checked:
            health.checked(None, now)
        else:
            health.served(now)
        assert (health.healthy is False) == (health.failure is not None)
        assert health.failure is None or health.next_check <= now + 60
