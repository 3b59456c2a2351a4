"""Plain HTTP when exits and servers misbehave: what may be sent twice, and what must not be sent at all."""

import pytest

from agent.relay.exits import Checks, Credentials, Exit
from agent.relay.hosts import AllowedHosts
from agent.relay.routes import Limits
from tests.relay.peers import (
    FakeExit,
    TcpServer,
    ask,
    audit,
    dial,
    eventually,
    read_all,
    read_head,
    relay_in_thread,
    route_over,
    status,
)

URL = "http://partner.test/"
GET = b"GET http://partner.test/ HTTP/1.1\r\n\r\n"
LAST_GET = b"GET http://partner.test/ HTTP/1.1\r\nConnection: close\r\n\r\n"
POST = b"POST http://partner.test/ HTTP/1.1\r\nConnection: close\r\nContent-Length: 3\r\n\r\npay"
KEPT_ALIVE = status(200, "Connection: keep-alive\r\n")


def relay_over(start, *servers, **options):
    checks = Checks(interval=0.2, timeout=0.5)
    login = Credentials(b"me", b"secret")
    exits = [
        Exit(f"exit{at}", each.endpoint, credentials=login, checks=checks) for at, each in enumerate(servers)
    ]
    return start(relay_in_thread(exits, **options))


@pytest.mark.parametrize("fault", [status(407), status(503), "close", "hang"])
def test_a_get_fails_over(start, fault):
    first, second = start(FakeExit(fault)), start(FakeExit(status(200)))
    relay = relay_over(start, first, second, limits=Limits(connect_seconds=1))
    assert ask(relay, LAST_GET).startswith(b"HTTP/1.1 200")
    assert (first.asked_for(URL), second.asked_for(URL)) == (1, 1)


def test_a_post_fails_over_with_its_body_when_it_cannot_have_been_passed_on(start):
    bodies = []

    def accept(sock):
        read_head(sock)
        bodies.append(sock.recv(3))
        sock.sendall(status(201))

    relay = relay_over(start, TcpServer(), start(FakeExit(status(407))), start(TcpServer(accept)))
    assert ask(relay, POST).startswith(b"HTTP/1.1 201")
    assert bodies == [b"pay"]


@pytest.mark.parametrize(("fault", "code"), [("close", b"502"), (status(503), b"503")])
def test_a_post_that_may_have_arrived_is_not_sent_again(start, fault, code):
    second = start(FakeExit(status(200)))
    assert ask(relay_over(start, start(FakeExit(fault)), second), POST)[9:12] == code
    assert not second.heads


def test_a_servers_own_503_is_passed_on_once(start):
    first, second = (
        start(FakeExit(status(403), faults={URL: status(503, "Retry-After: 7\r\n")})),
        start(FakeExit()),
    )
    assert b"Retry-After: 7" in ask(relay_over(start, first, second), LAST_GET)
    assert not second.heads


@pytest.mark.parametrize("start_of_page", [b"407 Login", b"503 Down\r\nX-Squid-Error: ERR_CONNECT_FAIL 111"])
def test_an_exits_page_that_quotes_the_request_is_withheld(start, start_of_page):
    proxy = start(
        TcpServer(lambda sock: sock.sendall(b"HTTP/1.1 %b\r\n\r\n%b" % (start_of_page, read_head(sock))))
    )
    reply = ask(relay_over(start, proxy), LAST_GET)
    assert b"X-Egress-Error: exit_" in reply
    assert b"Basic" not in reply


def test_a_slow_server_is_waited_for_while_the_exit_answers_checks(start):
    pings = []

    def slow_server_behind(sock):
        if read_head(sock).startswith(b"OPTIONS"):
            pings.append(sock.sendall(status(400)))
        else:
            eventually(lambda: pings)
            sock.sendall(status(200))

    second = start(FakeExit())
    relay = relay_over(
        start, start(TcpServer(slow_server_behind)), second, limits=Limits(connect_seconds=0.4)
    )
    assert ask(relay, LAST_GET).startswith(b"HTTP/1.1 200")
    assert not second.heads


@pytest.mark.parametrize(("reply", "connections"), [(KEPT_ALIVE, 1), (status(200), 3)])
def test_a_connection_to_the_exit_is_reused_only_on_its_word(start, reply, connections):
    def answer_all(sock):
        while read_head(sock):
            sock.sendall(reply)

    proxy = start(TcpServer(answer_all))
    assert ask(relay_over(start, proxy), GET + GET + LAST_GET).count(b"HTTP/1.1 200") == 3
    assert len(proxy.peers) == connections


def test_an_exit_that_drops_a_kept_connection_is_dialled_again(start):
    def answer_one(sock):
        read_head(sock)
        sock.sendall(KEPT_ALIVE)
        read_head(sock)

    assert ask(relay_over(start, start(TcpServer(answer_one))), GET + LAST_GET).count(b"HTTP/1.1 200") == 2


def test_each_request_on_a_connection_meets_the_allow_list(start):
    proxy = start(FakeExit(status(200)))
    exit = proxy.as_exit("only")
    relay = start(
        relay_in_thread([exit], route_over(exit, allowed_hosts=AllowedHosts.parse(["partner.test"])))
    )
    replies = ask(relay, GET + b"GET http://evil.test/ HTTP/1.1\r\nHost: partner.test\r\n\r\n")
    assert replies.startswith(b"HTTP/1.1 200")
    assert b"HTTP/1.1 403" in replies
    assert len(proxy.heads) == 1
    assert [(line["host"], line["result"]) for line in audit(relay, 2)] == [
        ("partner.test", "ok"),
        ("evil.test", "host_not_allowed"),
    ]


def test_a_malformed_chunk_never_reaches_the_exit(start):
    heard = []
    proxy = start(TcpServer(lambda sock: heard.append(read_all(sock))))
    request = (
        b"POST http://partner.test/ HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\n\nGET http://evil.test/"
    )
    assert ask(relay_over(start, proxy), request).startswith(b"HTTP/1.1 400")
    assert b"evil" not in eventually(lambda: heard)[0]


def test_a_response_cut_short_is_not_passed_off_as_whole(start):
    def stop_early(sock):
        read_head(sock)
        sock.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf")

    relay = relay_over(start, start(TcpServer(stop_early)))
    with pytest.raises(ConnectionResetError):
        ask(relay, GET)
    assert audit(relay, 1)[0]["result"] == "exit_reset"


def test_an_early_answer_reaches_a_client_that_is_still_uploading(start):
    relay = relay_over(start, start(FakeExit(status(413))))
    reply = ask(
        relay, b"PUT http://partner.test/ HTTP/1.1\r\nContent-Length: 99999999\r\n\r\n" + bytes(50_000)
    )
    assert reply.startswith(b"HTTP/1.1 413")
    assert b"Connection: close" in reply


def test_draining_does_not_wait_for_an_idle_connection(start):
    relay = relay_over(start, start(FakeExit(KEPT_ALIVE)))
    with dial(relay) as sock:
        sock.sendall(GET)
        assert b"keep-alive" in read_head(sock)
        relay.core.drain(600)
        assert read_all(sock) == b""
    eventually(lambda: not relay.thread.is_alive())
