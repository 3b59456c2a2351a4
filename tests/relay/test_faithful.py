"""Unfaithful relay: every byte, half-close and reset arrives in bounded memory, and nothing stays open."""

import errno
import fcntl
import os
import socket
import struct
import termios
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from random import Random

import pytest

from agent.relay.flow import MOST_PIPES
from bench.relay_servers import connect_through, egress_relay
from tests.relay.peers import (
    FakeExit,
    TcpServer,
    audit,
    dial,
    echo,
    eventually,
    exit_that,
    pattern,
    read_all,
    read_head,
    reset,
)

MB = 1 << 20


def sockets_and_pipe_ends(relay):
    links = []
    for entry in os.scandir(f"/proc/{relay.process.pid}/fd"):
        with suppress(FileNotFoundError):
            links.append(os.readlink(entry))
    return sum(link.startswith("socket:") for link in links), sum(link.startswith("pipe:") for link in links)


def test_half_close_then_5_mb_read_slowly(start):
    heard = []

    def answer_at_the_end(sock):
        heard.append(read_all(sock))
        sock.sendall(pattern(5 * MB))

    partner = start(TcpServer(answer_at_the_end))
    relay = start(egress_relay(UPSTREAM_PROXY=start(FakeExit()).address))
    before = relay.memory_bytes("VmHWM")
    with connect_through(relay.port, partner.address) as tunnel:
        tunnel.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 17)
        tunnel.sendall(b"question")
        tunnel.shutdown(socket.SHUT_WR)
        received = bytearray()
        while data := tunnel.recv(1 << 15):
            received += data
            time.sleep(0.002)
    assert heard == [b"question"]
    assert received == pattern(5 * MB)
    assert relay.memory_bytes("VmHWM") - before < 2 * MB
    (line,) = audit(relay, 1)
    assert (line["result"], line["bytes_up"], line["bytes_down"]) == ("ok", 8, 5 * MB)


def test_half_close_through_an_https_exit(start, certificates):
    def answer_at_the_end(sock):
        read_head(sock)
        sock.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        sock.sendall(read_all(sock)[::-1])

    proxy = start(TcpServer(answer_at_the_end, certificate=certificates.trusted))
    relay = start(
        egress_relay(UPSTREAM_PROXY=f"https://{proxy.address}", PROXY_CA_FILE=str(certificates.trusted.cert))
    )
    with connect_through(relay.port, "partner.test:1") as tunnel:
        tunnel.sendall(pattern(5 * MB))
        tunnel.shutdown(socket.SHUT_WR)
        assert read_all(tunnel) == pattern(5 * MB)[::-1]


def test_the_client_can_go_on_after_the_server_half_closes(start):
    heard = []

    def speak_then_listen(sock):
        sock.sendall(b"bye")
        sock.shutdown(socket.SHUT_WR)
        heard.append(read_all(sock))

    relay = start(egress_relay(UPSTREAM_PROXY=start(exit_that(speak_then_listen)).address))
    with connect_through(relay.port, "partner.test:1") as tunnel:
        assert read_all(tunnel) == b"bye"
        tunnel.sendall(pattern(MB))
    assert eventually(lambda: heard) == [pattern(MB)]


def test_bytes_that_share_a_segment_with_either_head_are_kept(start):
    proxy = start(FakeExit(success=b"HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\n220 greeting\r\n"))
    relay = start(egress_relay(UPSTREAM_PROXY=proxy.address))
    with dial(relay) as sock:
        sock.sendall(f"CONNECT {start(TcpServer()).address} HTTP/1.0\r\n\r\nearly".encode())
        sock.shutdown(socket.SHUT_WR)
        assert read_all(sock).partition(b"\r\n\r\n")[2] == b"220 greeting\r\nearly"


def test_the_tail_of_a_long_stream_is_not_held_back(start):
    relay = start(egress_relay(UPSTREAM_PROXY=start(exit_that(echo)).address))
    content = pattern(24 * MB + 1)
    with connect_through(relay.port, "partner.test:1") as tunnel, tunnel.makefile("rb") as reader:
        for message in content, b"!", content:
            threading.Thread(target=tunnel.sendall, args=(message,)).start()
            assert reader.read(len(message)) == message


def test_more_stalled_tunnels_than_pipes_each_get_their_own_bytes(start):
    def content(seed):
        return Random(seed).randbytes(MB // 4) * 24

    proxy = start(exit_that(lambda sock: sock.sendall(content(sock.recv(1)[0]))))
    relay = start(egress_relay(UPSTREAM_PROXY=proxy.address))
    tunnels = [start(connect_through(relay.port, "partner.test:1")) for _ in range(MOST_PIPES + 8)]
    for seed, tunnel in enumerate(tunnels):
        tunnel.sendall(bytes([seed]))
    eventually(lambda: sockets_and_pipe_ends(relay)[1] == 2 * MOST_PIPES)
    for tunnel in tunnels[::4]:
        reset(tunnel)
    audit(relay, len(tunnels[::4]))
    with connect_through(relay.port, "partner.test:1") as newcomer:  # next in line for their pipes
        newcomer.sendall(b"\xff")
        assert read_all(newcomer) == content(255)
    for seed, tunnel in reversed(list(enumerate(tunnels))):
        assert seed % 4 == 0 or read_all(tunnel) == content(seed)
    assert relay.memory_bytes("VmHWM") < 40 * MB


def test_a_reset_arrives_as_a_reset_after_the_last_words(start):
    def complain_and_reset(sock):
        sock.sendall(pattern(MB // 2))
        eventually(lambda: fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)) == struct.pack("i", 0))
        reset(sock)
        gone.set()

    gone = threading.Event()
    relay = start(egress_relay(UPSTREAM_PROXY=start(exit_that(complain_and_reset)).address))
    received = b""
    with connect_through(relay.port, "partner.test:1") as tunnel, pytest.raises(ConnectionResetError):
        gone.wait(2)
        while data := tunnel.recv(MB):
            received += data
    assert received == pattern(MB // 2)
    assert audit(relay, 1)[0]["result"] == "exit_reset"


def test_a_clients_reset_is_not_passed_on_as_a_clean_end(start):
    endings = []

    def listen(sock):
        try:
            endings.append(read_all(sock))
        except OSError as error:
            endings.append(error.errno)

    relay = start(egress_relay(UPSTREAM_PROXY=start(exit_that(listen)).address))
    reset(connect_through(relay.port, "partner.test:1"))
    assert eventually(lambda: endings) == [errno.ECONNRESET]


def test_urgent_data_does_not_stall_a_tunnel(start):
    def read_two_mb(sock):
        sock.sendall(b"same" if sock.recv(2 * MB, socket.MSG_WAITALL) == pattern(MB) * 2 else b"differs")

    relay = start(egress_relay(UPSTREAM_PROXY=start(exit_that(read_two_mb)).address))
    with connect_through(relay.port, "partner.test:1") as tunnel:
        tunnel.sendall(pattern(MB))
        tunnel.send(b"!", socket.MSG_OOB)
        tunnel.sendall(pattern(MB))
        assert read_all(tunnel) == b"same"


def test_1000_aborted_tunnels_leave_no_descriptor(start):
    def flood(sock):
        sock.sendall(bytes(200_000))
        read_all(sock)

    relay = start(egress_relay(UPSTREAM_PROXY=start(exit_that(flood)).address))
    request = b"CONNECT partner.test:1 HTTP/1.1\r\n\r\n"

    def abort(number):
        sock = dial(relay)
        sock.sendall(
            [request[:9], b"GET http://partner.test/ HTTP/1.1\r\n\r\n", request, request, request][number % 5]
        )
        if number % 5 >= 3:
            read_head(sock)
        (reset if number % 2 else socket.socket.close)(sock)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(abort, range(1000)))
    audit(relay, 1000)
    sockets, pipe_ends = sockets_and_pipe_ends(relay)
    assert sockets == 1
    assert pipe_ends <= 2 * MOST_PIPES
    assert "Traceback" not in relay.read("stderr")
