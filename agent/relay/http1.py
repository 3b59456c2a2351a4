"""HTTP/1 heads, with no I/O.

Strict on purpose: a request that the relay and an exit could read differently might slip a second
request past the allow-list.
"""

import re
from dataclasses import dataclass

from agent.relay.hosts import Endpoint, parse_endpoint

TOKEN = rb"[!#$%&'*+.^_`|~0-9A-Za-z-]++"
TARGET = rb"[\x21-\x7e\x80-\xff]++"
FIELD_VALUE = rb"[^\x00-\x08\x0a-\x1f\x7f]*+"
_FIELDS = rb"((?:%b:%b\r?\n)*+)\r?\n" % (TOKEN, FIELD_VALUE)
_STATUS_LINE = rb"HTTP/1\.([01]) ([1-9][0-9][0-9])(?: (%b))?\r?\n" % FIELD_VALUE

_REQUEST = re.compile(rb"(?:\r?\n)?(%b) (%b) HTTP/1\.([01])\r?\n%b" % (TOKEN, TARGET, _FIELDS))
_RESPONSE = re.compile(_STATUS_LINE + _FIELDS)
_STATUS = re.compile(_STATUS_LINE)
_HEAD_END = re.compile(rb"\n\r?\n")
_ABSOLUTE = re.compile(rb"(?i:http)://([^/?#]*)([/?].*)?")


class Malformed(ValueError):
    """The bytes are not HTTP that is safe to pass on. The message never quotes them."""


@dataclass(slots=True)
class Head:
    minor_version: int
    field_lines: bytes

    def fields(self) -> list[tuple[bytes, bytes]]:
        parts = (line.partition(b":") for line in self.field_lines.splitlines())
        return [(name, value.strip(b" \t")) for name, _, value in parts]

    def values(self, name: bytes) -> list[bytes]:
        """The value of each field called `name`, which is given in lower case."""
        if name not in self.field_lines.lower():
            return []
        return [value for field, value in self.fields() if field.lower() == name]

    def tokens(self, name: bytes) -> list[bytes]:
        return [token.strip(b" \t").lower() for value in self.values(name) for token in value.split(b",")]


@dataclass(slots=True)
class Request(Head):
    method: bytes
    target: bytes

    @property
    def keeps_alive(self) -> bool:
        options = self.tokens(b"connection") + self.tokens(b"proxy-connection")
        return b"close" not in options and (self.minor_version == 1 or b"keep-alive" in options)

    @property
    def is_safe(self) -> bool:
        """Whether sending it twice does no harm."""
        return self.method in (b"GET", b"HEAD", b"OPTIONS")


@dataclass(slots=True)
class Response(Head):
    status: int
    phrase: bytes


def head_length(buffer: bytes, searched: int = 0) -> int:
    """The length of the head that starts `buffer`, or 0 if it has not ended. Skips `searched` bytes."""
    match = _HEAD_END.search(buffer, searched - 2 if searched > 2 else 0)
    return match.end() if match else 0


def may_start_request(buffer: bytes) -> bool:
    return buffer[:1].isalpha() or buffer[:1] in b"\r\n"


def may_start_response(buffer: bytes) -> bool:
    return b"HTTP/".startswith(buffer[:5])


def parse_request(head: bytes) -> Request:
    match = _REQUEST.fullmatch(head)
    if not match:
        raise Malformed("not a well-formed HTTP/1 request")
    method, target, minor, field_lines = match.groups()
    return Request(int(minor), field_lines, method, target)


def parse_response(head: bytes) -> Response:
    match = _RESPONSE.fullmatch(head)
    if not match:
        raise Malformed("not a well-formed HTTP/1 response")
    minor, status, phrase, field_lines = match.groups()
    return Response(int(minor), field_lines, int(status), phrase or b"")


def parse_status(head: bytes) -> int:
    """The status alone, which is all that counts in a reply to CONNECT."""
    match = _STATUS.match(head)
    if not match:
        raise Malformed("not an HTTP/1 response")
    return int(match[2])


def parse_authority(authority: bytes, default_port: int | None = None) -> Endpoint:
    try:
        return parse_endpoint(authority.decode("latin-1"), default_port)
    except ValueError as error:
        raise Malformed(str(error)) from None


def split_absolute_target(target: bytes) -> tuple[Endpoint, bytes]:
    """The destination and the path of `http://host/path`."""
    match = _ABSOLUTE.fullmatch(target)
    if not match:
        raise Malformed("this is a proxy: send CONNECT host:port, or a request for an http:// URL")
    path = match[2] or b""
    return parse_authority(match[1], 80), path if path.startswith(b"/") else b"/" + path
