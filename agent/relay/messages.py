"""The HTTP heads that the relay sends, with no I/O."""

from http import HTTPStatus

from agent.relay.hosts import Endpoint
from agent.relay.http1 import Head, Request, Response
from agent.relay.reasons import Failure, Reason

ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"

_HOP_BY_HOP = frozenset(
    {b"connection", b"keep-alive", b"proxy-authenticate", b"proxy-authorization", b"proxy-connection"}
)
# Were `Connection` allowed to remove these, the next hop would take a body for another request.
_FRAMING = frozenset({b"content-length", b"transfer-encoding"})

# An exit's 407 is not passed on: the client would go looking for credentials that are not its to give.
_STATUSES = {
    Reason.AUTH: 503,
    Reason.FORBIDDEN: 403,
    Reason.SILENT: 504,
    Reason.UNREACHABLE: 504,
    Reason.NO_SOURCE: 503,
    Reason.NO_EXIT: 503,
    Reason.NO_ROUTE: 403,
    Reason.HOST_NOT_ALLOWED: 403,
    Reason.BAD_REQUEST: 400,
    Reason.HANDSHAKE_TOO_LARGE: 431,
    Reason.HANDSHAKE_TIMEOUT: 408,
    Reason.TOO_MANY_CONNECTIONS: 429,
    Reason.LOCAL_ERROR: 503,
    Reason.IDLE: 504,
}


def connect_request(destination: Endpoint, authorization: bytes) -> bytes:
    authority = str(destination).encode()
    return b"CONNECT %b HTTP/1.1\r\nHost: %b\r\n%b\r\n" % (authority, authority, authorization)


def ping_request(proxy: Endpoint) -> bytes:
    """A request to the proxy itself, which involves no destination."""
    return b"OPTIONS * HTTP/1.1\r\nHost: %b\r\nMax-Forwards: 0\r\n\r\n" % str(proxy).encode()


def proxied_request(request: Request, destination: Endpoint, path: bytes, authorization: bytes) -> bytes:
    """`request` in absolute form, for an exit."""
    url = b"http://" + _authority(destination) + (b"" if path == b"*" else path)
    return _request(request, destination, url, authorization)


def origin_request(request: Request, destination: Endpoint, path: bytes) -> bytes:
    """`request` as the destination itself expects it, for sending through a tunnel."""
    return _request(request, destination, path, b"")


def relayed_response(response: Response, *, keep_alive: bool) -> bytes:
    if response.status == 101:
        connection = _upgrade_fields(response)
    elif response.status < 200:
        connection = b""
    else:
        connection = b"Connection: keep-alive\r\n" if keep_alive else b"Connection: close\r\n"
    fields = _end_to_end_fields(response, also_without=b"upgrade" if response.status == 101 else b"")
    return b"HTTP/1.1 %d %b\r\n%b%b\r\n" % (response.status, response.phrase, fields, connection)


def error_response(failure: Failure) -> bytes:
    """The reason is in the status line too, since that is all that most clients show of a failed CONNECT."""
    status = HTTPStatus(_STATUSES.get(failure.reason, 502))
    body = f"egress-relay: {failure.reason}: {failure.message}\n".encode()
    head = (
        f"HTTP/1.1 {status.value} {status.phrase} ({failure.reason})\r\n"
        f"X-Egress-Error: {failure.reason}\r\n"
        "Content-Type: text/plain; charset=utf-8\r\n"
        f"Content-Length: {len(body)}\r\n"
        "Connection: close\r\n\r\n"
    )
    return head.encode() + body


def _request(request: Request, destination: Endpoint, target: bytes, authorization: bytes) -> bytes:
    # Host is rebuilt from the destination that was checked, so the two cannot disagree.
    return b"%b %b HTTP/1.%d\r\nHost: %b\r\n%b%b%b\r\n" % (
        request.method,
        target,
        request.minor_version,
        _authority(destination),
        _end_to_end_fields(request, also_without=b"host"),
        authorization,
        _upgrade_fields(request)
        if b"upgrade" in request.tokens(b"connection")
        else b"Connection: keep-alive\r\n",
    )


def _authority(destination: Endpoint) -> bytes:
    return str(destination).removesuffix(":80").encode()


def _upgrade_fields(head: Head) -> bytes:
    return b"Connection: Upgrade\r\nUpgrade: %b\r\n" % b", ".join(head.values(b"upgrade"))


def _end_to_end_fields(head: Head, also_without: bytes) -> bytes:
    dropped = _HOP_BY_HOP.union(head.tokens(b"connection"), [also_without]) - _FRAMING
    kept: list[bytes] = []
    for name, value in head.fields():
        lowered = name.lower()
        if lowered not in dropped:
            kept.append(b"%b: %b\r\n" % (name, value))
        if lowered == b"content-length":
            dropped |= {lowered}  # repeats have the same value, and some servers refuse them
    return b"".join(kept)
