"""The lease, sealing, health damping and wire formats, with time as an argument."""

import os
import random

import pytest

from agent.failover import copies, reports
from agent.failover.health import FAIL_AFTER, Health
from agent.failover.reports import Cause, Claim, Fitness, Hearsay, Report, Stance
from agent.failover.sealing import Sealer
from agent.kernel.conntrack import Key
from agent.kernel.detect import LEGACY, NFTABLES, choose_firewall
from gateway.kube.lease import Term


def test_a_leader_stops_writing_well_before_another_may_start():
    leader, rival = Term(15), Term(15)
    lease = {
        "metadata": {"resourceVersion": "1"},
        "spec": {"holderIdentity": "leader", "leaseDurationSeconds": 15},
    }
    leader.renewed(sent_at=100)
    assert [rival.is_vacant(lease, now) for now in (100, 115, 115.1)] == [False, False, True]
    assert leader.remaining(109) > 0 >= leader.remaining(110)
    lease["metadata"]["resourceVersion"] = "2"
    assert not rival.is_vacant(lease, 116)


def sealer(name, *keys):
    result = Sealer(name)
    result.keys = keys or [b"key"]
    return result


def introduced(a, b):
    _, challenge, _ = b.open(b"a", a.seal(b"b", b"hello"))
    assert a.open(b"b", challenge) == (None, None, True)
    return a, b


def test_a_message_counts_once_and_only_where_it_was_sent():
    a, b = introduced(sealer(b"a"), sealer(b"b"))
    first, second = a.seal(b"b", b"one"), a.seal(b"b", b"two")
    assert [b.open(b"a", each)[0] for each in (second, second, first)] == [b"two", None, None]
    assert b.open(b"a", a.seal(b"c", b"for another"))[0] is None
    assert b.open(b"c", a.seal(b"b", b"from another"))[0] is None


def test_a_recording_is_useless_after_either_end_restarts():
    a, b = introduced(sealer(b"a"), sealer(b"b"))
    recording = [a.seal(b"b", b"alive") for _ in range(3)]
    assert b.open(b"a", recording[0])[0] == b"alive"
    assert [sealer(b"b").open(b"a", each)[0] for each in recording] == [None] * 3
    a, b = introduced(sealer(b"a"), b)
    assert b.open(b"a", a.seal(b"b", b"new"))[0] == b"new"
    assert [b.open(b"a", each)[0] for each in recording] == [None] * 3


def test_any_changed_byte_or_another_key_is_refused():
    a, b = introduced(sealer(b"a"), sealer(b"b", b"key", b"next"))
    message = a.seal(b"b", b"payload")
    for place in range(len(message)):
        for damaged in (
            message[:place] + bytes([message[place] ^ 1]) + message[place + 1 :],
            message[:place],
        ):
            assert b.open(b"a", damaged) == (None, None, False)
    for key, expected in ((b"next", b"payload"), (b"wrong", None)):
        a.keys = [key]
        assert b.open(b"a", a.seal(b"b", b"payload"))[0] == expected


@pytest.mark.parametrize("seed", range(10))
def test_wire_formats_round_trip(seed):
    chance = random.Random(seed)
    stances = {
        address: Stance(
            chance.random() < 0.5,
            chance.getrandbits(32),
            chance.choice(list(Fitness)),
            9,
            8191,
            chance.choice(list(Cause)),
        )
        for address in range(chance.choice([0, 3, 4095]))
    }
    report = Report(
        0.06,
        7,
        chance.choice([None, stances]),
        True,
        (Hearsay(1, Claim(2, 3), 0.25),) * chance.choice([0, 1800]),
    )
    assert reports.decode(reports.encode(report) + b"added later") == report
    assert len(reports.encode(report)) < 65400
    changes = [
        (Key(6, os.urandom(size), os.urandom(size), 1, 65535), chance.randrange(3)) for size in (4, 16, 4)
    ]
    assert list(copies.decode(copies.encode(changes))) == changes


def verdicts(answers, seconds):
    """The times at which trust changes, for a target that answers when `answers(time)`."""
    health, changes = Health(), []
    while (now := health.next_probe) < seconds:
        before = health.distrusted
        health.start_probe(now)
        if answers(now):
            health.passed(now, now)
        changes += [now] if health.distrusted != before else []
    return changes


def test_a_dead_target_is_noticed_in_time_and_a_lost_probe_is_not():
    (noticed,) = verdicts(lambda now: now < 5.01, 20)
    assert FAIL_AFTER <= noticed - 5.01 < 2.3
    assert verdicts(lambda now: not 5 <= now < 5.9, 20) == []


def test_a_flapping_target_soon_stays_distrusted():
    changes = verdicts(lambda now: now % 10 < 7, 250)
    assert len(changes) % 2 == 1 and changes[-1] < 40


@pytest.mark.parametrize(
    ("legacy", "nft", "chosen"),
    [
        (":KUBE-IPTABLES-HINT - [0:0]", "-A a\n-A b", LEGACY),
        ("-A a\n-A b", ":KUBE-IPTABLES-HINT - [0:0]", NFTABLES),
        (":KUBE-IPTABLES-HINT - [0:0]\n:cali-FORWARD - [0:0]", "", NFTABLES),
        ("-A DOCKER", "", LEGACY),
        ("-A FORWARD -j EGW-ACCEPT", "", NFTABLES),
    ],
)
def test_the_firewall_follows_the_host(legacy, nft, chosen):
    assert choose_firewall(legacy, nft) == chosen
