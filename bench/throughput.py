"""The packet path against a plain masquerade on a node that runs no agent."""

import json
import re
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

from bench.common import ADDRESS, Row, process
from gateway.lab.hosts import Host, wait_for
from gateway.lab.lab import Lab, running
from gateway.lab.scene import Scene
from gateway.lab.traffic import PARTNER

_ROUNDS, _SECONDS = 7, "2"
_NGINX = """daemon off; master_process off; pid {folder}/nginx.pid; events {{ worker_connections 4096; }}
http {{ access_log off; server {{ listen 8080 backlog=4096; return 200 ok; }} }}"""


def _gigabits(congestion: str, host: Host) -> float:
    time.sleep(0.2)
    result = json.loads(host.run("iperf3", "--json", "-c", PARTNER, "-t", _SECONDS, "-C", congestion))
    return float(result["end"]["sum_received"]["bits_per_second"]) / 1e9


def _connections(lab: Lab, host: Host) -> float:
    for node in lab.nodes.values():
        node.run("conntrack", "--flush")
    time.sleep(0.5)
    output = host.run(
        "wrk", "-t1", "-c32", f"-d{_SECONDS}", "-H", "Connection: close", f"http://{PARTNER}:8080/"
    )
    return float(re.findall(r"Requests/sec:\s+([\d.]+)", output)[0])


def _compare(
    figure: str, measure: Callable[[Host], float], ours: Host, plain: Host, unit: str, target: str
) -> Row:
    rounds = [(measure(ours), measure(plain)) for _ in range(_ROUNDS)]
    ratio, (mine, theirs) = (
        median(a / b for a, b in rounds),
        (median(each) for each in zip(*rounds, strict=True)),
    )
    digits = 1 if theirs < 1000 else 0
    return Row(figure, f"{ratio:.2f}", f"{mine:,.{digits}f} against {theirs:,.{digits}f} {unit}", target)


def throughput(firewall: str) -> Iterator[Row]:
    with running(firewall) as lab:
        scene = Scene(lab)
        # The capture would cost both paths, and flatter the ratio.
        lab.partner.run("nft", "flush ruleset")
        scene.add_policy(egressIP=ADDRESS)
        selected, unselected = scene.add_pod(), scene.add_pod(labels={})
        lab.add_node("bare")
        plain = lab.add_pod("bare", namespace=scene.namespace)
        (lab.folder / "nginx.conf").write_text(_NGINX.format(folder=lab.folder))
        nginx = ("nginx", "-e", "stderr", "-c", str(lab.folder / "nginx.conf"))
        with process(lab, lab.partner, "iperf3", "-s"), process(lab, lab.partner, *nginx):
            time.sleep(1)
            bbr, cubic, rate = (
                partial(_gigabits, "bbr"),
                partial(_gigabits, "cubic"),
                partial(_connections, lab),
            )
            yield _compare("throughput, BBR", bbr, selected, plain, "Gbit/s", "0.75")
            yield _compare("throughput, cubic", cubic, selected, plain, "Gbit/s", "")
            yield _compare("an unselected pod's throughput, BBR", bbr, unselected, plain, "Gbit/s", "0.95")
            yield _compare("new connections, with a standby", rate, selected, plain, "a second", "")
            scene.other_gateway(lab.owner(ADDRESS)).patch({"metadata": {"labels": {"role": None}}})
            wait_for(lambda: len(lab.record(ADDRESS).spec.nodes) == 1, "one gateway")
            yield _compare("new connections, one gateway", rate, selected, plain, "a second", "0.6")
