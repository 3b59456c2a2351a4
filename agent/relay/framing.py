"""Where an HTTP/1 body ends, with no I/O. The bytes themselves are passed on unchanged."""

import re
import sys

from agent.relay.http1 import FIELD_VALUE, TOKEN, Head, Malformed, Request, Response

_CHUNK_SIZE = re.compile(rb"([0-9A-Fa-f]{1,15})[ \t]*+(?:;%b)?\r\n" % FIELD_VALUE)
_TRAILER = re.compile(rb"%b:%b\r\n" % (TOKEN, FIELD_VALUE))
_LONGEST_LINE = 8192


class Body:
    """A body that lasts until the connection closes, as a tunnel's does."""

    __slots__ = ("complete", "opaque")
    ends_at_close = True

    def __init__(self) -> None:
        self.complete = False
        self.opaque = sys.maxsize  # how many of the next bytes may pass unseen

    def take(self, data: bytes) -> int:
        """Consume the start of `data` that belongs to this body, and return its length."""
        return len(data)

    def skip(self, count: int) -> None:
        """Account for `count` bytes, at most `opaque`, that passed unseen."""


class SizedBody(Body):
    __slots__ = ()
    ends_at_close = False

    def __init__(self, length: int) -> None:
        self.opaque = length
        self.complete = length == 0

    def take(self, data: bytes) -> int:
        count = min(len(data), self.opaque)
        self.skip(count)
        return count

    def skip(self, count: int) -> None:
        self.opaque -= count
        self.complete = self.opaque == 0


class ChunkedBody(Body):
    __slots__ = ("_after_data", "_in_trailers", "_line")
    ends_at_close = False

    def __init__(self) -> None:
        self.complete = False
        self.opaque = 0
        self._line = b""
        self._after_data = False
        self._in_trailers = False

    def take(self, data: bytes) -> int:
        position = 0
        while position < len(data) and not self.complete:
            if self.opaque:
                end = min(position + self.opaque, len(data))
                self.opaque -= end - position
            else:
                end = data.find(b"\n", position) + 1 or len(data)
                self._line += data[position:end]
                if len(self._line) > _LONGEST_LINE:
                    raise Malformed("a line of the chunked body is too long")
                if self._line.endswith(b"\n"):
                    self._end_line()
            position = end
        return position

    def skip(self, count: int) -> None:
        self.opaque -= count

    def _end_line(self) -> None:
        line, self._line = self._line, b""
        if self._after_data:
            if line != b"\r\n":
                raise Malformed("a chunk is longer than its size")
            self._after_data = False
        elif self._in_trailers:
            self.complete = line == b"\r\n"
            if not self.complete and not _TRAILER.fullmatch(line):
                raise Malformed("a trailer is malformed")
        elif match := _CHUNK_SIZE.fullmatch(line):
            self.opaque = int(match[1], 16)
            self._after_data = self.opaque > 0
            self._in_trailers = self.opaque == 0
        else:
            raise Malformed("a chunk size is malformed")


def request_body(request: Request) -> Body:
    return _declared_body(request) or SizedBody(0)


def response_body(request: Request, response: Response) -> Body:
    if request.method == b"HEAD" or response.status in (204, 304):
        return SizedBody(0)
    return _declared_body(response) or Body()


def _declared_body(head: Head) -> Body | None:
    codings, lengths = head.tokens(b"transfer-encoding"), head.values(b"content-length")
    if codings:
        # Older proxies answer as HTTP/1.0 and still pass a server's chunks on.
        too_old = head.minor_version == 0 and isinstance(head, Request)
        if codings != [b"chunked"] or lengths or too_old:
            raise Malformed("Transfer-Encoding must be chunked, on HTTP/1.1, with no Content-Length")
        return ChunkedBody()
    if not lengths:
        return None
    if len(set(lengths)) > 1 or not lengths[0].isdigit() or len(lengths[0]) > 18:
        raise Malformed("Content-Length is not one number")
    return SizedBody(int(lengths[0]))
