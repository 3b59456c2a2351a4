"""Misleading health: exits that accept and then fail, destinations that are bad, and exits that recover."""

import socket
import threading
from dataclasses import replace

import pytest

from agent.relay.exits import Checks, Exit
from agent.relay.hosts import Endpoint
from agent.relay.routes import Limits
from bench.relay_servers import connect_through, unused_port
from tests.relay.peers import (
    FakeExit,
    TcpServer,
    audit,
    echoes,
    eventually,
    refusal,
    relay_in_thread,
    route_over,
    status,
)

WATCHED = frozenset({0})
IMPATIENT = Limits(connect_seconds=2)
FAULTS = {
    "exit_407": status(407),
    "exit_403": status(403),
    "exit_5xx": status(503),
    "exit_silent": "hang",
    "exit_closed": "close",
    "exit_bad_reply": b"SSH-2.0-OpenSSH\r\n",
}


@pytest.fixture
def partner(start):
    return start(TcpServer())


@pytest.fixture
def target(start):
    return start(TcpServer())


@pytest.mark.parametrize("reason", FAULTS)
def test_each_fault_fails_over_unseen_with_its_own_reason_and_traffic_returns(start, partner, target, reason):
    first, second = start(FakeExit(FAULTS[reason])), start(FakeExit())
    preferred = replace(first.as_exit("first"), checks=Checks((target.endpoint,), interval=0.2, timeout=0.5))
    relay = start(relay_in_thread([preferred, second.as_exit("second")], limits=IMPATIENT))

    assert echoes(relay, partner.address)
    assert (first.asked_for(partner.address), second.asked_for(partner.address)) == (1, 1)
    eventually(lambda: relay.state("first") == (False, reason))
    assert echoes(relay, partner.address)
    assert (first.asked_for(partner.address), second.asked_for(partner.address)) == (1, 2)

    first.fault = None
    eventually(lambda: relay.state("first") == (True, None))
    assert echoes(relay, partner.address)
    assert (first.asked_for(partner.address), second.asked_for(partner.address)) == (2, 2)
    assert len(partner.peers) == 3


def test_checks_tell_dns_tls_refusal_and_no_route_apart_with_no_traffic(start, target, certificates):
    impostor, plain = (
        start(FakeExit(certificate=certificates.stranger)),
        start(TcpServer(lambda s: s.send(b"x" * 9))),
    )
    options = {"checks": Checks((target.endpoint,), interval=0.2), "watched_marks": WATCHED}
    tls = {"tls": True, "ca_bundle": certificates.trusted.cert.read_text(), **options}
    exits = {
        Exit("nameless", Endpoint("proxy.invalid", 1), **options): "exit_dns",
        Exit("absent", Endpoint("127.0.0.1", unused_port()), **options): "exit_refused",
        Exit("unrouted", Endpoint("192.0.2.1", 1), **options): "exit_unreachable",
        Exit("impostor", impostor.endpoint, **tls): "exit_tls",
        Exit("plain", plain.endpoint, **tls): "exit_tls",
    }
    relay = start(relay_in_thread(list(exits)))
    eventually(lambda: all(relay.state(exit.name) == (False, reason) for exit, reason in exits.items()))
    assert refusal(relay, target.address)[0] == 502
    assert not impostor.heads
    assert not target.peers


@pytest.mark.parametrize("has_targets", [True, False])
@pytest.mark.parametrize("code", [403, 502])
def test_a_bad_destination_asked_for_200_times_leaves_the_exit_healthy(
    start, partner, target, has_targets, code
):
    proxy = start(FakeExit(faults={"bad.test:443": status(code)}))
    relay = start(relay_in_thread([proxy.as_exit("only", *[target] * has_targets)]))
    assert {refusal(relay, "bad.test:443")[0] for _ in range(200)} == {code}
    assert proxy.asked_for("bad.test:443") == 200
    assert echoes(relay, partner.address)
    assert [report.healthy for report in relay.reports] == [True]


def test_a_silent_destination_leaves_an_exit_without_targets_healthy(start):
    proxy = start(FakeExit(faults={"slow.test:443": "hang"}))
    relay = start(relay_in_thread([proxy.as_exit("only")], limits=Limits(connect_seconds=0.2)))
    assert {refusal(relay, "slow.test:443") for _ in range(4)} == {(504, "exit_silent")}
    eventually(lambda: proxy.asked_for("*") >= 2)
    assert not relay.reports


def test_one_live_target_is_enough(start, target):
    proxy = start(FakeExit())
    relay = start(relay_in_thread([proxy.as_exit("only", TcpServer(), target, watched_marks=WATCHED)]))
    eventually(lambda: len(target.peers) >= 3)
    assert [report.healthy for report in relay.reports] == [True]


@pytest.mark.parametrize("reason", ["exit_407", "exit_silent"])
def test_traffic_returns_to_an_exit_that_has_no_targets(start, partner, reason):
    first, second = start(FakeExit(FAULTS[reason])), start(FakeExit())
    preferred = replace(first.as_exit("first"), checks=Checks(interval=0.2, timeout=0.5))
    relay = start(relay_in_thread([preferred, second.as_exit("second")], limits=IMPATIENT))

    def state_after_a_connection():
        assert echoes(relay, partner.address)
        return relay.state("first")

    eventually(lambda: state_after_a_connection() == (False, reason))
    first.fault = None
    eventually(lambda: state_after_a_connection() == (True, None))


def test_with_only_a_silent_exit_clients_are_refused_without_trying_it(start, partner, target):
    proxy = start(FakeExit("hang"))
    exit = Exit(
        "only", proxy.endpoint, checks=Checks((target.endpoint,), 6, timeout=0.1), watched_marks=WATCHED
    )
    relay = start(relay_in_thread([exit]))
    eventually(lambda: relay.state("only") == (False, "exit_silent"))
    assert refusal(relay, partner.address) == (504, "exit_silent")
    assert not proxy.asked_for(partner.address)
    assert not partner.peers


def test_a_hung_lookup_delays_only_its_own_exit_and_any_address_of_a_name_will_do(start, partner):
    proxy, release, stuck = start(FakeExit(host="::1")), threading.Event(), threading.Event()

    def lookup(name):
        if name == "slow.test":
            stuck.set()
            release.wait()
        return ["192.0.2.1", "127.0.0.1", "::1"]

    slow, quick = (Exit(name, Endpoint(name, proxy.port)) for name in ("slow.test", "quick.test"))
    relay = start(relay_in_thread([slow, quick], route_over(slow), lookup=lookup))
    with socket.create_connection(("127.0.0.1", relay.port), 30) as waiting:
        waiting.sendall(f"CONNECT {partner.address} HTTP/1.1\r\n\r\n".encode())
        assert stuck.wait(30)
        relay.core.configure([slow, quick], route_over(quick))
        assert echoes(relay, partner.address)
        release.set()
        assert waiting.recv(12) == b"HTTP/1.1 200"


def test_a_name_is_looked_up_again_when_its_address_dies(start, partner):
    proxy, answers = start(FakeExit(host="127.0.0.2")), ["127.0.0.3"]
    exit = replace(
        proxy.as_exit("moved", partner, watched_marks=WATCHED), proxy=Endpoint("proxy.test", proxy.port)
    )
    relay = start(relay_in_thread([exit], lookup=lambda _name: answers[:]))
    eventually(lambda: relay.state("moved") == (False, "exit_refused"))
    answers[0] = "127.0.0.2"
    eventually(lambda: relay.state("moved") == (True, None))
    assert echoes(relay, partner.address)


def test_after_an_edit_open_connections_finish_on_the_old_exit(start, partner):
    old, new = start(FakeExit()), start(FakeExit())
    relay = start(relay_in_thread([old.as_exit("exit")]))
    with connect_through(relay.port, partner.address) as tunnel:
        relay.core.configure([new.as_exit("exit")])
        assert echoes(relay, partner.address)
        tunnel.sendall(b"still")
        assert tunnel.recv(5) == b"still"
    assert (len(old.heads), len(new.heads)) == (1, 1)
    assert [line["result"] for line in audit(relay, 2)] == ["ok", "ok"]

    relay.core.configure([])
    assert refusal(relay, partner.address) == (503, "no_exit")
    assert len(partner.peers) == 2
