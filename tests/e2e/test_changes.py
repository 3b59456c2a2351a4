"""Policies change, agents restart and other programs interfere, all under traffic."""

import os
import re
import signal
import subprocess
import time

import pytest

from gateway.lab.faults import frozen
from gateway.lab.hosts import wait_for
from gateway.lab.nodes import LEGACY, command
from gateway.lab.traffic import OTHER_PARTNER, PARTNER, PARTNER6, Download, Outage, dial, greeting, seen_as

V4, V6 = "203.0.113.10", "2001:db8::10"


def kernel_state(node):
    saves = [node.run(f"{tool}-legacy-save") for tool in ("iptables", "ip6tables")]
    parts = [
        *(line for save in saves for line in save.splitlines() if re.match(r"-A|:\S+ (-|DROP)", line)),
        node.run("nft", "--stateless", "list", "ruleset"),
        node.run("ipset", "list", "-name"),
        node.run("ip", "-brief", "link"),
        *(
            node.run("ip", family, *what)
            for family in ("-4", "-6")
            for what in (["rule"], ["route", "show", "table", "all"])
        ),
    ]
    return re.sub(r"\[\d+:\d+\]", "", "\n".join(parts))


def test_a_hundred_edits_under_traffic_break_and_leak_nothing(scene):
    scene.add_policy(egressIP=V4, destinationCIDRs=[PARTNER])
    pod = scene.add_pod()
    with Download(pod) as download, Outage(pod) as stream:
        for edit in range(100):
            scene.edit_policy(
                destinationCIDRs=[f"192.0.2.{edit}", f"198.51.100.20/{24 + edit % 9}"], wait=False
            )
            assert seen_as(pod) == V4
        scene.wait_for_reason("Applied")
        assert download.is_flowing()
    assert stream.answered == stream.sent
    assert scene.sources() == {V4}


def test_open_flows_are_reset_or_rerouted_when_a_policy_comes_changes_and_goes(scene):
    pod, node = scene.add_pod(), scene.worker.address
    steps = [
        (node, lambda: scene.add_policy(egressIPs=[V4, V6], destinationCIDRs=[PARTNER, PARTNER6]), V4),
        (V4, lambda: scene.edit_policy(egressIPs=["203.0.113.11", "2001:db8::11"]), "203.0.113.11"),
        ("203.0.113.11", scene.delete_policy, node),
    ]
    with Download(pod, OTHER_PARTNER) as bystander, dial(pod, protocol="udp", timeout=0.1) as datagrams:

        def datagram_source():
            try:
                return greeting(datagrams)
            except OSError:
                return None

        for before, change, after in steps:
            with dial(pod) as idle, dial(pod, PARTNER6) as idle6, Download(pod) as download:
                assert [greeting(idle), download.seen_as, datagram_source()] == [before] * 3
                greeting(idle6)
                change()
                for connection in (idle, idle6):
                    with pytest.raises(ConnectionResetError):
                        connection.recv(1)
                assert isinstance(
                    wait_for(lambda: download.error, "the download's end"), ConnectionResetError
                )
            wait_for(lambda: datagram_source() == after, f"the UDP flow to leave by {after}")  # noqa: B023
        assert bystander.is_flowing()


def test_a_restart_adopts_the_kernel_and_clears_what_was_deleted_meanwhile(scene):
    scene.add_policy("doomed", egressIP="203.0.113.11", selector={"matchLabels": {"app": "doomed"}})
    doomed = scene.add_pod(labels={"app": "doomed"})
    scene.add_policy(egressIP=V4)
    pod = scene.add_pod()
    with Download(pod) as download, Outage(pod) as stream:
        scene.worker.stop_agent(signal.SIGKILL)
        scene.delete_policy("doomed")
        (scene.worker.folder / "state" / "links.json").unlink()
        before = kernel_state(scene.worker)
        # Slow lists: nothing may be written from half a view.
        scene.lab.api_server.send_signal(signal.SIGSTOP)
        scene.worker.start_agent(wait=False)
        time.sleep(2)
        during = kernel_state(scene.worker)
        scene.lab.api_server.send_signal(signal.SIGCONT)
        assert during == before
        scene.worker.wait_for_agent()
        assert seen_as(doomed) == scene.worker.address
        assert scene.worker.run("ip", "rule").count("fwmark") == 1
        assert download.is_flowing()
    assert stream.sources == {V4}
    assert stream.answered == stream.sent


def test_whatever_is_removed_comes_back_and_nothing_leaks(scene):
    scene.add_policy(egressIP=V4)
    pod, owner = scene.add_pod(), scene.lab.owner(V4)
    table = re.search(r"fwmark \S+ lookup (\d+)", scene.worker.run("ip", "rule"))[1]
    damage = [
        (scene.worker, "ip rule delete priority 105"),
        (scene.worker, f"ip route flush table {table}"),
        (scene.worker, f"ip route replace default via 203.0.113.1 table {table} metric 1024"),
        (scene.worker, "ip link set egw0 down"),
        (scene.worker, "ip link delete egw0"),
        (scene.worker, "ip address flush dev egw0"),
        (scene.worker, "sysctl -qw net.ipv4.conf.egw0.rp_filter=1"),
        (owner, "ip rule delete priority 105"),
        (owner, "ip route flush table 20000"),
        (owner, "ip link delete egw0"),
    ]
    if scene.lab.firewall == LEGACY:
        damage += [
            (scene.worker, "iptables-legacy -w -t nat -F EGW-TRANSLATE"),
            (scene.worker, "iptables-legacy -w -t nat -D PREROUTING -j EGW-STEER"),
            (scene.worker, "ipset flush"),
            (owner, "iptables-legacy -w -t nat -F EGW-TRANSLATE"),
            (owner, "iptables-legacy -w -D FORWARD -j EGW-ACCEPT"),
        ]
    else:
        damage += [
            (scene.worker, "nft flush map inet egress-gateway pods4"),
            (scene.worker, "nft flush chain inet egress-gateway translate"),
            (owner, "nft flush map inet egress-gateway egress4"),
            (owner, "iptables-nft -D FORWARD -s 250.0.0.0/7 -i egw0 -j ACCEPT"),
        ]
    scene.lab.api_server.send_signal(signal.SIGSTOP)
    try:
        with Outage(pod):
            for node, step in damage:
                node.run(*step.split())
                wait_for(lambda: seen_as(pod, timeout=0.2) == V4, f"the repair after `{step}`", 3)
                assert scene.sources() == {V4}, step
    finally:
        scene.lab.api_server.send_signal(signal.SIGCONT)


def test_flows_that_leak_when_the_whole_firewall_is_flushed_are_cut_and_counted(scene):
    scene.add_policy(egressIP=V4)
    pod, ended = scene.add_pod(), 'egress_agent_flows_ended_total{cause="repair"}'
    before = scene.worker.metric(ended)
    # Past the sweep for the new pod, which would otherwise count the flow as its own.
    time.sleep(0.3)
    os.kill(scene.worker.agent.pid, signal.SIGSTOP)
    scene.worker.run("nft", "delete table inet egress-gateway")
    if scene.lab.firewall == LEGACY:
        for step in ("-t mangle -F", "-t nat -D PREROUTING -j EGW-STEER"):
            scene.worker.iptables(step)
    with dial(pod) as leaked:
        assert greeting(leaked) == scene.worker.address
        os.kill(scene.worker.agent.pid, signal.SIGCONT)
        with pytest.raises(ConnectionResetError):
            leaked.recv(1)
    assert seen_as(pod) == V4
    assert scene.worker.metric(ended) > before


def test_a_masquerade_put_ahead_of_ours_never_shows(scene):
    scene.add_policy(egressIP=V4)
    pod, nodes = scene.add_pod(), (scene.worker, scene.lab.owner(V4))
    for node in nodes:
        node.iptables("-t nat -I POSTROUTING -j MASQUERADE")
        try:
            wait_for(lambda: seen_as(pod, timeout=0.1) == V4, "our rule to be first again", 3)
        finally:
            node.iptables("-t nat -D POSTROUTING -j MASQUERADE")
    assert scene.sources() == {V4}


def test_a_late_node_is_inside_and_dry_run_and_cleanup_leave_it_as_found(scene):
    scene.add_policy(egressIPs=[V4, V6])
    client = scene.add_pod()
    node = scene.lab.add_node("late", {"role": "gateway"})
    try:
        pod = scene.lab.add_pod("late", {"egress": "proxeon"}, scene.namespace)
        scene.lab.serve(pod)
        scene.wait_until_seen(client, client.addresses[4], to=pod.addresses[4])
        time.sleep(0.2)
        found = kernel_state(node)
        assert "egw0" in node.run(command("egress-agent"), "--dry-run")
        assert kernel_state(node) == found

        node.start_agent()
        scene.wait_until_seen(pod, V4)
        wait_for(lambda: "late" in scene.lab.record(V4).spec.nodes, "the node to be ranked")
        printed = node.run(command("egress-agent"), "--dry-run")
        assert all(text in printed for text in (V4, pod.addresses[4], "fwmark", "encap ip"))
        with node.entered():
            refusal = subprocess.run(
                [command("egress-agent"), "--cleanup"], env=os.environ | node.environment, capture_output=True
            )
        assert refusal.returncode == 1 and b"stop it first" in refusal.stderr

        with dial(pod) as connection:
            assert greeting(connection) == V4
            assert node.stop_agent() == 0
            assert seen_as(pod) == V4
            node.run(command("egress-agent"), "--cleanup")
            assert "250." not in node.run("conntrack", "-L")
        assert kernel_state(node) == found
        assert not (node.folder / "state").exists()
        assert seen_as(pod) == node.address
    finally:
        scene.lab.remove_node(node)


def test_policies_come_and_go_quickly(scene):
    pods = [scene.add_pod(name) for name in scene.lab.nodes]
    scene.add_policy(egressIP=V4, destinationCIDRs=[PARTNER])
    scene.edit_gateway(reclaimPolicy="Delete", addresses=["203.0.113.10-203.0.113.90"])
    with Download(pods[0]) as download:
        for number in range(60):
            scene.add_policy(f"p{number}", wait=False, destinationCIDRs=[f"192.0.2.{number}"])
            if number >= 3:
                scene.delete_policy(f"p{number - 3}")
            time.sleep(0.01)
        scene.wait_for_reason("Applied", "p59")
        assert download.is_flowing()
    assert [node.agent.poll() for node in scene.lab.nodes.values()] == [None] * 3


def test_a_forward_chain_that_ends_by_rejecting_everything(scene):
    scene.add_policy(egressIPs=[V4, V6])
    pod, owner = scene.add_pod(), scene.lab.owner(V4)
    ours = 2 + (scene.lab.firewall == LEGACY)
    owner.iptables(f"-I FORWARD {ours + 1} -j REJECT")
    try:
        scene.wait_until_seen(pod, V4)
        assert owner.iptables("-S FORWARD").endswith("-j REJECT --reject-with icmp-port-unreachable\n")
    finally:
        owner.iptables("-D FORWARD -j REJECT")


@pytest.mark.any_firewall
def test_other_programs_nftables_writes_are_no_repairs_and_stop_nothing(scene):
    repairs = scene.worker.metric("egress_agent_repairs_total")
    scene.add_policy(egressIP=V4)
    scene.add_pod()
    # iptables-nft cannot read a table with a rule like this.
    scene.worker.run("nft", "insert rule ip filter FORWARD ct state established,related accept")
    try:
        time.sleep(0.6)
        assert scene.worker.metric("egress_agent_repairs_total") == repairs
        scene.worker.stop_agent()
        scene.worker.run(command("egress-agent"), "--cleanup")
        scene.worker.start_agent()
        scene.wait_until_seen(scene.add_pod(), V4)
    finally:
        handle = re.search(
            r"ct state.*handle (\d+)", scene.worker.run("nft", "-a", "list chain ip filter FORWARD")
        )[1]
        scene.worker.run("nft", f"delete rule ip filter FORWARD handle {handle}")


@pytest.mark.any_firewall
def test_a_node_that_the_controller_does_not_know_still_holds_new_pods(scene):
    scene.add_policy(egressIP=V4)
    with frozen(scene.lab.controllers[-1]):
        node = scene.lab.add_node("late")
        try:
            node.start_agent(wait=False)
            wait_for(lambda: "egress-gateway" in node.run("nft", "list", "tables"), "the agent's rules")
            pod = scene.lab.new_pod("late", scene.namespace)
            pod.attach()
            assert seen_as(pod, timeout=0.3) == "silence"
        finally:
            scene.lab.remove_node(node)
