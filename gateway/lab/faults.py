"""Faults that last for the length of a `with`."""

import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from gateway.lab.hosts import Host


@contextmanager
def frozen(process: "subprocess.Popen[bytes]") -> Iterator[None]:
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


@contextmanager
def filtering(host: Host, rule: str, hook: str = "input", family: str = "inet") -> Iterator[None]:
    chain = f"chain c {{ type filter hook {hook} priority -400; {rule}; }}"
    host.run("nft", f"table {family} fault{hook} {{ {chain}; }}")
    try:
        yield
    finally:
        host.run("nft", f"delete table {family} fault{hook}")
