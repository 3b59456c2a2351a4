"""Inputs for the parsers."""

import ssl
from contextlib import suppress
from itertools import pairwise


def client_hello(server_name, padding=0):
    """OpenSSL's own ClientHello, without its record header, grown by about `padding` bytes."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.set_alpn_protocols(["h2", *(f"{index:099}" for index in range(padding // 100))])
    outgoing = ssl.MemoryBIO()
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=server_name).do_handshake()
    return outgoing.read()[5:]


def in_records(pieces):
    return b"".join(b"\x16\x03\x01" + len(piece).to_bytes(2) + piece for piece in pieces)


def split(data, random, most=12):
    cuts = sorted(random.sample(range(1, len(data)), min(random.randint(0, most), max(len(data) - 1, 0))))
    return [data[begin:end] for begin, end in pairwise([0, *cuts, len(data)])]


def mutate(data, random):
    data = bytearray(data)
    for _ in range(random.randint(1, 4)):
        at = random.randrange(len(data) + 1)
        new = random.choice([b"", b"\r", b"\n", b"\r\n", b" ", b"\t", b":", b"\0", b"@", random.randbytes(1)])
        data[at : at + random.randint(0, 2)] = new
    return bytes(data)
