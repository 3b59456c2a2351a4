"""Seeded properties of the parsers. llhttp, through httptools, and OpenSSL are the second opinions."""

import base64
import ipaddress
import json
import re
from random import Random
from urllib.parse import quote

import httptools
import pytest

from agent.relay.audit import Record, audit_line
from agent.relay.exits import Credentials, parse_check_target, parse_proxy_url
from agent.relay.framing import ChunkedBody, request_body
from agent.relay.hosts import AllowedHosts, Endpoint, parse_endpoint
from agent.relay.http1 import Malformed, head_length, parse_request, split_absolute_target
from agent.relay.messages import proxied_request
from agent.relay.sniff import OPAQUE, Protocol, Sniffed, Sniffer
from tests.relay.samples import client_hello, in_records, mutate, split


def sniff(pieces):
    sniffer = Sniffer()
    return next(filter(None, map(sniffer.feed, pieces)), None)


def bytewise(data):
    return [data[at : at + 1] for at in range(len(data))]


def test_the_server_name_is_found_however_the_hello_is_cut():
    random = Random(1)
    hello = client_hello("Partner.Test", padding=2000)
    assert len(hello) > 2000
    expected = Sniffed(Protocol.TLS, "partner.test")
    assert sniff(bytewise(in_records(bytewise(hello)))) == expected
    for _ in range(300):
        wire = in_records(split(hello, random))
        assert sniff(split(wire + random.randbytes(random.randint(0, 9)), random)) == expected
        assert sniff([wire[: random.randrange(len(wire))]]) is None


@pytest.mark.parametrize(
    "name",
    [b"a.test\r\nX: y", b"a.test\0.b.te", b"a.test@b.tes", b"a.test:22/.a", b"169.254.0.10", b"0x7f00000001"],
)
def test_a_server_name_that_is_no_dns_name_is_ignored(name):
    hello = client_hello("partner.test").replace(b"partner.test", name)
    assert sniff([in_records([hello])]) == Sniffed(Protocol.TLS, None)


def test_damaged_greetings_get_one_verdict_however_they_arrive():
    random = Random(2)
    originals = [in_records([client_hello("partner.test")]), b"GET /a HTTP/1.1\r\nHost: a\r\n\r\n"]
    for _ in range(3000):
        wire = mutate(random.choice(originals), random)
        verdict = sniff([wire])
        assert sniff(split(wire, random)) == verdict
        assert not (verdict and verdict.server_name) or re.fullmatch(r"[a-z0-9_.-]+", verdict.server_name)


@pytest.mark.parametrize(
    "greeting",
    [
        b"SSH-2.0-OpenSSH\r\n",
        b"\0\0\0\x08\x04\xd2\x16\x2f",
        b"PRI * HTTP/2.0\r\n",
        b"OPTIONS * RTSP/1.0\r\n",
        b"GET key\r\n",
        b"CONNECT a.test:443 HTTP/1.1\r\n",
        b"GET http://a.test/ HTTP/1.1\r\n",
    ],
)
def test_other_protocols_are_opaque(greeting):
    assert sniff([greeting]) == sniff(bytewise(greeting)) == OPAQUE


def chunked(content, random):
    chunks = [piece for piece in split(content, random) if piece]
    lines = [b"%X%b\r\n%b\r\n" % (len(each), random.choice([b"", b";a=b"]), each) for each in chunks]
    return b"".join(lines) + b"0\r\n" + random.choice([b"", b"Sum: 1\r\n"]) + b"\r\n"


def test_a_chunked_body_ends_at_its_last_byte():
    random = Random(3)
    for _ in range(1000):
        wire = chunked(random.choice([random.randbytes(300), b"0\r\n\r\n" * 9, b""]), random)
        body = ChunkedBody()
        assert sum(map(body.take, split(wire + b"GET / HTTP/1.1\r\n\r\n", random))) == len(wire)
        assert body.complete


def test_a_head_ends_at_its_blank_line_however_it_arrives():
    random = Random(4)
    for head in [b"GET / HTTP/1.1\r\nA: b\r\n\r\n", b"GET / HTTP/1.0\n\n"] * 200:
        buffer = b""
        for piece in split(head + b"\r\n\r\nmore", random):
            buffer += piece
            if length := head_length(buffer, len(buffer) - len(piece)):
                break
        assert length == len(head)


class NextHop:
    """What llhttp makes of some bytes."""

    def __init__(self, wire):
        self.urls, self.fields, self.completed = [], [], 0
        self.on_url = self.urls.append
        httptools.HttpRequestParser(self).feed_data(wire)

    def on_header(self, name, value):
        self.fields.append((name.lower(), value))

    def on_message_complete(self):
        self.completed += 1


def test_the_next_hop_sees_exactly_the_one_request_that_was_checked():
    random = Random(5)
    hidden = b"GET http://evil.test/ HTTP/1.1\r\n\r\n"
    start = b"POST http://a.test/x HTTP/1.1\r\nHost: evil.test\r\nProxy-Authorization: theirs\r\n"
    start += b"Connection: content-length, transfer-encoding\r\n"
    originals = [
        start + b"Content-Length: %d\r\n\r\n%b" % (len(hidden), hidden),
        start + b"Transfer-Encoding: chunked\r\n\r\n" + chunked(hidden, random),
    ]
    agreed = 0
    for _ in range(10000):
        wire = mutate(random.choice(originals), random)
        length = head_length(wire)
        try:
            request = parse_request(wire[:length])
            destination, path = split_absolute_target(request.target)
            body = request_body(request)
            content = wire[length:][: body.take(wire[length:])]
            seen = NextHop(proxied_request(request, destination, path, b"") + content)
        except (Malformed, httptools.HttpParserError):
            continue
        authority = str(destination).removesuffix(":80").encode()
        assert seen.urls == [b"http://" + authority + path]
        assert seen.completed == body.complete
        assert [value for name, value in seen.fields if name in (b"host", b"proxy-authorization")] == [
            authority
        ]
        agreed += 1
    assert agreed > 500


@pytest.mark.parametrize(
    "fields",
    [
        b"Content-Length: 1\r\nTransfer-Encoding: chunked",
        b"Content-Length: 1\r\nContent-Length: 2",
        b"Content-Length: +1",
        b"Content-Length : 1",
        b"Transfer-Encoding: chunked, identity",
        b"A: b\r\n Content-Length: 1",
        b"A: b\rContent-Length: 1",
    ],
)
def test_ambiguous_framing_is_refused(fields):
    with pytest.raises(Malformed):
        request_body(parse_request(b"POST / HTTP/1.1\r\n" + fields + b"\r\n\r\n"))


def test_an_endpoint_has_one_spelling():
    random = Random(6)
    for _ in range(5000):
        text = mutate(random.choice([b"A.test.:443", b"10.0.0.1:80", b"[2001:DB8:0::1]:1"]), random)
        try:
            endpoint = parse_endpoint(text.decode("latin-1"))
        except ValueError:
            continue
        assert parse_endpoint(str(endpoint)) == endpoint
        assert re.fullmatch(r"[a-z0-9_.:-]+", endpoint.host)
        if endpoint.host.replace(".", "").isdigit():
            ipaddress.IPv4Address(endpoint.host)


@pytest.mark.parametrize(
    ("destination", "permitted"),
    {
        "API.example.com.:1": True,
        "x.api.example.com:1": False,
        "a.b.partner.test:443": True,
        "a.partner.test:80": False,
        "partner.test:443": False,
        "evilpartner.test:443": False,
        "a.partner.test.evil.test:443": False,
        "[2001:db8:0::1]:22": True,
        "[::ffff:192.0.2.1]:5": True,
        "192.0.2.2:5": False,
    }.items(),
)
def test_allowed_hosts(destination, permitted):
    allowed = AllowedHosts.parse(["api.example.com", "*.partner.test:443", "[2001:db8::1]:22", "192.0.2.1"])
    assert allowed.permits(parse_endpoint(destination)) is permitted


@pytest.mark.parametrize(
    "pattern", ["*", "*.", "a.*.test", "*a.test", "*.1.2.3.4", "a.test:0", "https://a.test", ""]
)
def test_bad_host_patterns_are_refused(pattern):
    with pytest.raises(ValueError, match="not a host pattern"):
        AllowedHosts.parse([pattern])


@pytest.mark.parametrize(
    ("url", "expected"),
    {
        "proxy.test:8080": (("proxy.test", 8080), False, None),
        "HTTP://proxy.test/": (("proxy.test", 80), False, None),
        "https://[2001:db8::1]": (("2001:db8::1", 443), True, None),
        "http://u:p/a@s#s?@10.0.0.1:1\n": (("10.0.0.1", 1), False, Credentials(b"u", b"p/a@s#s?")),
    }.items(),
)
def test_proxy_urls(url, expected):
    assert parse_proxy_url(url) == expected


def test_any_password_survives_a_url_and_stays_out_of_reprs():
    random = Random(7)
    for _ in range(500):
        password = b"marker" + random.randbytes(random.randint(0, 99))
        parsed = parse_proxy_url(f"http://me:{quote(password)}@proxy.test:1")
        assert base64.b64decode(parsed.credentials.header().split()[2], validate=True) == b"me:" + password
        assert "marker" not in repr(parsed)


@pytest.mark.parametrize(
    "url", ["socks5://u:marker@a:1", "u:marker", "http://u:marker@", "u:marker@a", "u:marker://a"]
)
def test_a_bad_url_is_not_quoted(url):
    with pytest.raises(ValueError) as raised:
        parse_proxy_url(url)
    assert "marker" not in str(raised.value)


def test_check_targets():
    spellings = ["tcp://a.test:443", "https://a.test/health", "a.test:443"]
    assert {parse_check_target(each) for each in spellings} == {Endpoint("a.test", 443)}


def test_an_audit_line_is_one_line_of_json_whatever_is_in_it():
    random = Random(8)
    for _ in range(300):
        record = Record("10.0.0.1", 0)
        text = record.pod = record.policy = record.exit = record.detail = random.randbytes(20).decode(
            "latin-1"
        )
        (line,) = audit_line(record, 1, 2, 0.25, 86400.5).splitlines()
        fields = json.loads(line)
        assert {fields[name] for name in ("pod", "policy", "exit", "detail")} == {text}
        assert (fields["time"], fields["duration_ms"]) == ("1970-01-02T00:00:00.500Z", 250)
