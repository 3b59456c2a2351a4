"""What stands around the relay in tests: far ends that record what they saw, and exits that misbehave."""

import hashlib
import json
import socket
import ssl
import struct
import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace

from agent.relay.exits import Checks, Exit
from agent.relay.hosts import Endpoint
from agent.relay.routes import Route
from agent.relay.server import Relay
from bench.relay_servers import connect_through, running, server_folder, unused_port

PATIENCE = 30


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


def read_all(sock):
    return b"".join(iter(lambda: sock.recv(1 << 16), b""))


def read_head(sock):
    head = b""
    while not head.endswith(b"\r\n\r\n") and (byte := sock.recv(1)):
        head += byte
    return head


def echo(sock):
    while data := sock.recv(1 << 16):
        sock.sendall(data)


def reset(sock):
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.close()


def dial(server):
    return socket.create_connection(("127.0.0.1", server.port), PATIENCE)


def ask(server, request):
    """Send bytes, and return everything that comes back."""
    with dial(server) as sock:
        sock.sendall(request)
        return read_all(sock)


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)


def curl(relay, *arguments):
    return run("curl", "-q", "-sS", "--noproxy", "", "-x", relay.address, *arguments)


def echoes(relay, destination):
    with connect_through(relay.port, destination) as tunnel:
        tunnel.sendall(b"ping")
        return tunnel.recv(4, socket.MSG_WAITALL) == b"ping"


def refusal(relay, destination):
    """The status and reason with which a CONNECT is refused."""
    reply = ask(relay, f"CONNECT {destination} HTTP/1.1\r\n\r\n".encode()).decode()
    return int(reply[9:12]), reply.partition("X-Egress-Error: ")[2].partition("\r")[0]


def audit(relay, count):
    """The audit lines, once there are at least `count`."""
    eventually(lambda: relay.read("stdout").count("\n") >= count)
    return [json.loads(line) for line in relay.read("stdout").split("\n")[:-1]]


def server_context(certificate):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate.cert, certificate.key)
    return context


class TcpServer:
    """Gives each connection to `handle`, in a thread."""

    def __init__(self, handle=None, *, host="127.0.0.1", port=None, certificate=None):
        self.handle = handle or self.handle
        self.port = port or unused_port()
        self.endpoint = Endpoint(host, self.port)
        self.address = str(self.endpoint)
        self.peers = []
        self._tls = certificate and server_context(certificate)
        self._open = set()

    def __enter__(self):
        family = socket.AF_INET6 if ":" in self.endpoint.host else socket.AF_INET
        self._listener = socket.create_server(self.endpoint, family=family, backlog=2048)
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()
        return self

    def __exit__(self, *_):
        for sock in [self._listener, *self._open]:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self._listener.close()

    def handle(self, sock):
        echo(sock)

    def _accept(self):
        with suppress(OSError):
            while True:
                sock, peer = self._listener.accept()
                self.peers.append(peer[0])
                threading.Thread(target=self._serve, args=(sock,), daemon=True).start()

    def _serve(self, sock):
        with suppress(OSError):
            if self._tls:
                sock = self._tls.wrap_socket(sock, server_side=True)
            self._open.add(sock)
            self.handle(sock)
        self._open.discard(sock)
        sock.close()


class WebServer(TcpServer):
    """Answers with the path and the SHA-256 of the request's body, except on the paths in `Handler`."""

    def __init__(self, **options):
        super().__init__(**options)
        self.requests = []

    def handle(self, sock):
        Handler(sock, ("", 0), self)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        body = self.read_body()
        self.server.requests.append(
            SimpleNamespace(method=self.command, path=self.path, headers=self.headers, body=body)
        )
        _, kind, *rest = self.path.split("/")
        content = f"{self.path} {hashlib.sha256(body).hexdigest()}".encode()
        if kind in ("bytes", "chunked", "unsized"):
            content = pattern(int(rest[0]))
        self.send_response(int(rest[0]) if kind == "status" else 200)
        if kind == "chunked":
            self.send_header("Transfer-Encoding", "chunked")
            pieces = [content[at : at + 100_000] for at in range(0, len(content), 100_000)]
            content = b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in [*pieces, b""])
        elif kind == "unsized":
            self.close_connection = True
        else:
            self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command != "HEAD" and self.path not in ("/status/204", "/status/304"):
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def read_body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def log_message(self, *_):
        pass


def pattern(size):
    """Bytes in which any loss or reordering shows."""
    return hashlib.shake_128(b"relay").digest(size)


class FakeExit(TcpServer):
    """A CONNECT proxy that, unlike Squid, passes half-closes and resets on, and fails when told to.

    `fault` is None, "hang", "close", or the bytes to answer with. `faults` has them by destination.
    """

    def __init__(self, fault=None, *, faults=None, success=b"HTTP/1.1 200 OK\r\n\r\n", **options):
        super().__init__(**options)
        self.fault, self.faults, self.success = fault, faults or {}, success
        self.heads = []

    def asked_for(self, destination):
        return sum(head.split()[1] == destination.encode() for head in self.heads)

    def as_exit(self, name, *targets, **options):
        checks = Checks(tuple(target.endpoint for target in targets), interval=0.2, timeout=1.5)
        return Exit(name, self.endpoint, checks=checks, **options)

    def handle(self, sock):
        if not (head := read_head(sock)):
            return
        self.heads.append(head)
        method, target = head.decode().split()[:2]
        fault = self.faults.get(target, self.fault)
        if fault is None and method != "CONNECT":
            fault = status(405)
        if fault is None:
            self._tunnel(sock, *target.rsplit(":", 1))
        elif fault != "close":
            sock.sendall(b"" if fault == "hang" else fault)
            read_all(sock)

    def _tunnel(self, sock, host, port):
        try:
            far = socket.create_connection(
                ("127.0.0.1" if host.endswith(".test") else host.strip("[]"), port)
            )
        except OSError:
            sock.sendall(status(503))
            return
        with far:
            sock.sendall(self.success)
            upward = threading.Thread(target=_pipe, args=(sock, far), daemon=True)
            upward.start()
            _pipe(far, sock)
            upward.join()


def _pipe(source, sink):
    try:
        while data := source.recv(1 << 16):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)
    except OSError:
        for sock in source, sink:
            with suppress(OSError):
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                sock.shutdown(socket.SHUT_RD)


def status(code, fields=""):
    return f"HTTP/1.1 {code} Status\r\n{fields}Content-Length: 0\r\n\r\n".encode()


def exit_that(behave, **options):
    """An exit that grants every CONNECT and then plays the far end itself."""

    def handle(sock):
        read_head(sock)
        sock.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        behave(sock)

    return TcpServer(handle, **options)


@contextmanager
def tinyproxy(user, password):
    port = unused_port()
    with server_folder() as folder:
        (folder / "conf").write_text(f"Port {port}\nListen 127.0.0.1\nBasicAuth {user} {password}\n")
        with running(["tinyproxy", "-d", "-c", folder / "conf"], port, folder) as server:
            yield server


def route_over(*exits, **options):
    route = Route("team/pod", "team/policy", tuple(exit.name for exit in exits), **options)
    return lambda _accepted: route


@contextmanager
def relay_in_thread(exits, router=None, *, transparent=(), **options):
    """The library, with an explicit listener on `port` and any transparent ones."""
    reports = []
    with tempfile.NamedTemporaryFile() as log:
        relay = Relay(
            exits, router or route_over(*exits), audit_fd=log.fileno(), on_health=reports.append, **options
        )
        port = unused_port()
        relay.add_explicit_listener(socket.create_server(("127.0.0.1", port), backlog=2048))
        for listener in transparent:
            relay.add_transparent_listener(listener)
        thread = threading.Thread(target=relay.run, daemon=True)
        thread.start()
        try:
            yield SimpleNamespace(
                core=relay,
                thread=thread,
                port=port,
                address=f"127.0.0.1:{port}",
                reports=reports,
                read=lambda _name: Path(log.name).read_text(),
                state=lambda name: next(
                    ((r.healthy, r.reason) for r in relay.health() if r.exit == name), None
                ),
            )
        finally:
            relay.drain(0)
            thread.join(PATIENCE)
            assert not thread.is_alive()
