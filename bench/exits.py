"""The relay as pods meet it: behind the agent's rules, and dialling from an egress address."""

import json
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack

from bench.common import ADDRESS, Row, agent_processes, cpu_seconds, mebibytes, process
from bench.relay_servers import squid
from gateway.api.exits import EgressExit
from gateway.lab.lab import running
from gateway.lab.scene import Scene
from gateway.lab.traffic import OTHER_PARTNER, PARTNER


def exits(firewall: str) -> Iterator[Row]:
    with running(firewall) as lab, ExitStack() as stack:
        scene = Scene(lab)
        with lab.partner.entered():
            proxy = stack.enter_context(squid())
        stack.enter_context(process(lab, lab.partner, "iperf3", "-s"))
        lab.create(
            EgressExit.KIND, "squid", {"url": f"{OTHER_PARTNER}:{proxy.port}", "namespaceSelector": {}}
        )
        pod = scene.add_pod()
        scene.add_policy(egressIP=ADDRESS, exits=["squid"])
        time.sleep(1)
        relay = agent_processes(scene.worker, "agent.exits")
        yield Row("the relay's process, idle", f"{mebibytes(relay, 'Pss'):.0f} MiB PSS")

        def spent() -> tuple[float, float]:
            return cpu_seconds(relay), proxy.cpu_seconds()

        before = spent()
        received = json.loads(pod.run("iperf3", "--json", "-c", PARTNER, "-t", "5", "-R"))["end"][
            "sum_received"
        ]
        ours, theirs = (
            (after - start) / (received["bytes"] / 2**30)
            for after, start in zip(spent(), before, strict=True)
        )
        yield Row(
            "CPU per GiB",
            f"{ours:.2f} s at {received['bits_per_second'] / 1e9:.1f} Gbit/s",
            f"{theirs:.2f} s in the exit, a Squid",
        )

        before = spent()
        count = int(
            re.findall(r"(\d+) requests in", pod.run("wrk", "-t1", "-c8", "-d5", f"http://{PARTNER}/"))[0]
        )
        ours, theirs = ((after - start) / count * 1e6 for after, start in zip(spent(), before, strict=True))
        yield Row(
            "CPU per connection, plain HTTP",
            f"{ours:.0f} µs at {count / 5:,.0f} a second",
            f"{theirs:.0f} µs in the exit",
        )
