"""What the measurements share."""

import os
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

from gateway.lab.hosts import Host
from gateway.lab.lab import Lab
from gateway.lab.nodes import Node

ADDRESS = "203.0.113.10"


class Row(NamedTuple):
    figure: str
    measured: str
    beside: str = ""
    target: str = ""


def milliseconds(samples: Iterable[float]) -> str:
    values = sorted(samples)
    return f"median {median(values) * 1000:.1f} ms, worst {values[-1] * 1000:.0f} ms"


@contextmanager
def process(lab: Lab, host: Host, *arguments: str) -> Iterator["subprocess.Popen[bytes]"]:
    started = host.spawn(arguments, lab.folder / "bench.log")
    try:
        yield started
    finally:
        os.killpg(started.pid, 9)
        started.wait()


def agent_processes(node: Node, named: str = "") -> list[int]:
    assert node.agent
    ours = (pid for pid in node.processes() if os.getpgid(pid) == node.agent.pid)
    return [pid for pid in ours if named in Path(f"/proc/{pid}/cmdline").read_text()]


def cpu_seconds(pids: Iterable[int]) -> float:
    threads = (thread for pid in pids for thread in Path(f"/proc/{pid}/task").iterdir())
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


def mebibytes(pids: Iterable[int], field: str) -> float:
    lines = (line for pid in pids for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines())
    return sum(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) / 1024
