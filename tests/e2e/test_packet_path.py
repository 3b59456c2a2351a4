"""What the partner sees, and what must stay as it was."""

import os
import socket
import threading

import pytest

from gateway.lab.control_plane import ADDRESS as API_SERVER
from gateway.lab.hosts import wait_for
from gateway.lab.nodes import LEGACY
from gateway.lab.scene import SELECTED
from gateway.lab.traffic import OTHER_PARTNER, PARTNER, PARTNER6, dial, greeting, seen_as

V4, V6 = "203.0.113.10", "2001:db8::10"


def add_service(node, address, endpoint):
    node.iptables(f"-t nat -A KUBE-SERVICES -d {address} -j DNAT --to-destination {endpoint}")


@pytest.fixture
def services(scene):
    yield
    for node in scene.lab.nodes.values():
        node.iptables("-t nat -F KUBE-SERVICES")


def test_tcp_udp_and_icmp_leave_by_the_address_from_every_node(scene):
    scene.add_policy(egressIPs=[V4, V6])
    pods = [scene.add_pod(node) for node in scene.lab.nodes]
    for pod in pods:
        for partner, address in ((PARTNER, V4), (PARTNER6, V6)):
            assert seen_as(pod, partner) == address
            assert seen_as(pod, partner, protocol="udp") == address
            pod.run("ping", "-c1", "-W3", partner)
    assert scene.sources() == {V4, V6}
    assert {
        scene.api.request("GET", f"/apis/egressgateway.dev/v1alpha1/egressnodes/{name}")["status"]["firewall"]
        for name in scene.lab.nodes
    } == {scene.lab.firewall}


def test_other_pods_and_the_node_keep_their_address(scene):
    scene.add_policy(egressIP=V4)
    assert seen_as(scene.add_pod(labels={"egress": "other"})) == scene.worker.address
    assert seen_as(scene.add_pod(namespace=scene.add_namespace())) == scene.worker.address
    assert seen_as(scene.worker) == scene.worker.address


def test_pods_behind_a_bridge(scene):
    scene.add_policy(egressIP=V4)
    recorded, published, other = pods = [
        scene.lab.new_pod("gw-b", scene.namespace, bridged=True) for _ in range(3)
    ]
    try:
        recorded.start(SELECTED)
        other.start({})
        published.schedule(SELECTED)
        published.attach()
        published.publish()
        assert [seen_as(pod, timeout=5) for pod in pods] == [V4, V4, scene.lab.nodes["gw-b"].address]
        assert seen_as(recorded, PARTNER6) == "refused"
    finally:
        scene.lab.nodes["gw-b"].ip("link delete cni0")


def test_destinations_exclusions_and_ports(scene):
    pod, node = scene.add_pod(), scene.worker.address
    scene.add_policy(egressIP=V4, destinationCIDRs=["198.51.100.77/24"], excludedCIDRs=[f" {OTHER_PARTNER} "])
    assert [seen_as(pod, to) for to in (PARTNER, OTHER_PARTNER)] == [V4, node]
    assert seen_as(pod, PARTNER6) == scene.worker.addresses[6]

    many = [{"port": port, "endPort": port + 1} for port in range(100, 200, 4)]
    scene.edit_policy(
        excludedCIDRs=[], ports=[*many, {"port": 8001, "endPort": 8005}, {"protocol": "UDP", "port": 8000}]
    )
    assert [seen_as(pod, port=port) for port in (8000, 8001)] == [node, V4]
    assert [seen_as(pod, port=port, protocol="udp") for port in (8000, 8001)] == [V4, node]


def test_ipv6_is_refused_at_once_unless_it_is_excluded(scene):
    pod = scene.add_pod()
    scene.add_policy(egressIP=V4)
    assert {seen_as(pod, PARTNER6) for _ in range(30)} == {"refused"}
    assert scene.sources() == set()
    scene.edit_policy(excludedCIDRs=["::/0"])
    assert seen_as(pod, PARTNER6) == scene.worker.addresses[6]


def test_overlaps_follow_priority_then_prefix_and_survive_a_restart(scene):
    pod = scene.add_pod()
    scene.add_policy("default", "", egressIP="203.0.113.11", namespaceSelector={})
    assert seen_as(pod) == "203.0.113.11"
    scene.add_policy("older", egressIP="203.0.113.12")
    scene.add_policy("younger", egressIP="203.0.113.13")
    scene.add_policy("narrow", egressIP="203.0.113.14", destinationCIDRs=[OTHER_PARTNER])
    scene.add_policy(
        "enforced", "", egressIP="203.0.113.15", namespaceSelector={}, priority=5, ports=[{"port": 8001}]
    )

    def seen():
        return [seen_as(pod), seen_as(pod, OTHER_PARTNER), seen_as(pod, OTHER_PARTNER, 8001)]

    assert seen() == ["203.0.113.12", "203.0.113.14", "203.0.113.15"]
    assert "older" in scene.wait_for_reason("LostOverlap", "younger", type_="Overridden").message
    scene.wait_for_reason("NoOverlap", "enforced", "", type_="Overridden")
    scene.wait_for_reason("Applied", "younger")
    scene.worker.stop_agent()
    scene.worker.start_agent()
    assert seen() == ["203.0.113.12", "203.0.113.14", "203.0.113.15"]


def test_label_changes_of_pods_and_namespaces_take_effect(scene):
    pod = scene.add_pod(labels={"tier": "web"})
    selector = {
        "matchLabels": None,
        "matchExpressions": [{"key": "tier", "operator": "NotIn", "values": ["web"]}],
    }
    scene.add_policy(
        "wide", "", egressIP=V4, selector=selector, namespaceSelector={"matchLabels": {"paid": "yes"}}
    )
    scene.api.request(
        "PATCH", f"/api/v1/namespaces/{scene.namespace}", {"metadata": {"labels": {"paid": "yes"}}}
    )
    assert seen_as(pod) == scene.worker.address
    scene.api.request("PATCH", pod.path, {"metadata": {"labels": {"tier": "batch"}}})
    scene.wait_until_seen(pod, V4)
    scene.api.request(
        "PATCH", f"/api/v1/namespaces/{scene.namespace}", {"metadata": {"labels": {"paid": None}}}
    )
    scene.wait_until_seen(pod, scene.worker.address)


def test_the_inside_is_untouched(scene, services):
    scene.add_policy(egressIPs=[V4, V6])
    pod, peer, gateway = scene.add_pod(), scene.add_pod("gw-a", {}), scene.lab.nodes["gw-b"]
    scene.lab.serve(peer, *peer.addresses.values())
    scene.lab.serve(gateway, gateway.address)
    for family in (4, 6):
        assert seen_as(pod, peer.addresses[family]) == pod.addresses[family]
    assert seen_as(pod, gateway.address) == scene.worker.address

    # A cluster IP, as for DNS, and a load balancer's address that kube-proxy short-cuts.
    for address in ("10.96.0.10", "198.51.100.99"):
        add_service(scene.worker, address, peer.addresses[4])
        assert {seen_as(pod, address, protocol=protocol) for protocol in ("tcp", "udp")} == {pod.addresses[4]}

    with dial(pod, API_SERVER, 6443) as connection:
        entry = scene.worker.run("conntrack", "-L", "-p", "tcp", "--sport", str(connection.getsockname()[1]))
    assert f"dst={scene.worker.address}" in entry

    scene.worker.ip("address add 172.17.0.1/32 dev lo")
    scene.lab.serve(scene.worker)
    assert seen_as(pod, "172.17.0.1") == pod.addresses[4]
    assert scene.sources() == set()


def test_an_outside_client_reaches_a_selected_pod_by_node_port(scene, services):
    scene.add_policy(egressIP=V4)
    pod = scene.add_pod()
    scene.lab.serve(pod, pod.addresses[4])
    for protocol in ("tcp", "udp"):
        scene.worker.iptables(
            f"-t nat -A KUBE-SERVICES -p {protocol} --dport 30000 -j DNAT --to {pod.addresses[4]}:8000"
        )
        assert seen_as(scene.lab.partner, scene.worker.address, 30000, protocol) == PARTNER


def test_a_service_with_an_outside_endpoint_never_shows_the_node(scene, services):
    scene.add_policy(egressIP=V4)
    pod = scene.add_pod()
    add_service(scene.worker, "10.96.0.20", PARTNER)
    if scene.lab.firewall == LEGACY:
        assert seen_as(pod, "10.96.0.20") == "refused"
        assert scene.worker.metric("egress_agent_unsteerable_packets_total") >= 1
    else:
        assert seen_as(pod, "10.96.0.20") == V4
    assert scene.sources() <= {V4}


def test_network_policy_still_applies(scene):
    scene.add_policy(egressIP=V4)
    for node in scene.lab.nodes.values():
        pod = scene.add_pod(node.name)
        # Without the CNI's accept, only FORWARD's policy is left.
        node.iptables("-D FORWARD -s 10.244.0.0/16 -j ACCEPT")
        try:
            assert seen_as(pod, timeout=0.3) == "silence"
        finally:
            node.iptables("-A FORWARD -s 10.244.0.0/16 -j ACCEPT")
        assert seen_as(pod) == V4


def echo(connection, size):
    payload, received = os.urandom(size), bytearray()
    sender = threading.Thread(target=connection.sendall, args=(payload,))
    sender.start()
    while len(received) < size:
        received += connection.recv(1 << 20)
    sender.join()
    return received == payload


@pytest.mark.parametrize("mtu", [1500, 1400])
def test_large_transfers_with_icmp_filtered(scene, mtu):
    hosts = [*scene.lab.nodes.values(), scene.lab.router, scene.lab.partner]

    def set_mtu(value):
        for node in scene.lab.nodes.values():
            node.ip(f"link set eth0 mtu {value}")
            scene.lab.router.ip(f"link set {node.name} mtu {value}")

    no_icmp = """table inet mute { chain out { type filter hook output priority 0;
        icmp type destination-unreachable drop; icmpv6 type packet-too-big drop; }; }"""
    set_mtu(mtu)
    for host in hosts:
        host.run("nft", "-f", "-", stdin=no_icmp)
    try:
        scene.add_policy(egressIPs=[V4, V6])
        pod = scene.add_pod()
        # With offloads, a veth carries packets of any size.
        for host in (pod, scene.lab.partner):
            host.run("ethtool", "-K", "eth0", "tso", "off", "gso", "off")
        for partner, address in ((PARTNER, V4), (PARTNER6, V6)):
            with dial(pod, partner, timeout=20) as connection:
                assert greeting(connection) == address
                assert echo(connection, 10_000_000)
        with dial(pod, protocol="udp") as datagrams:
            datagrams.setsockopt(socket.IPPROTO_IP, 10, 0)  # IP_MTU_DISCOVER: let it be fragmented
            datagrams.send(bytes(mtu - 60))
            assert datagrams.recv(4096) == f"{V4}\n".encode() + bytes(mtu - 60)
    finally:
        set_mtu(1500)
        scene.lab.partner.run("ethtool", "-K", "eth0", "tso", "on", "gso", "on")
        for host in hosts:
            host.run("nft", "delete table inet mute")


def test_other_programs_marks_survive_and_do_not_nat_the_outer_packet(scene):
    scene.add_policy(egressIP=V4)
    pod = scene.add_pod()
    scene.worker.run(
        "nft", "-f", "-",
        stdin=f"""table ip other {{
            chain early {{ type filter hook prerouting priority -170;
                ip saddr {pod.addresses[4]} meta mark set 0x4000 ct mark set ct mark | 0x80; }}
            chain late {{ type filter hook postrouting priority 200;
                oifname egw0 meta mark 0x4000 ct mark & 0x80 != 0 counter; }}
        }}""",
    )  # fmt: skip
    try:
        assert seen_as(pod) == V4
        assert "packets 0" not in scene.worker.run("nft", "list chain ip other late")
    finally:
        scene.worker.run("nft", "delete table ip other")


def test_a_policy_that_cannot_be_served_blocks_and_says_why(scene):
    pod = scene.add_pod()
    scene.add_policy(gateway="missing", destinationCIDRs=[PARTNER], wait=False)
    assert "create it" in scene.wait_for_reason("GatewayNotFound").message
    wait_for(lambda: seen_as(pod, timeout=0.3) == "refused", "the refusal")
    scene.sources()
    assert [seen_as(pod), seen_as(pod, protocol="udp")] == ["refused", "refused"]
    assert scene.sources() == set()
    assert seen_as(pod, OTHER_PARTNER) == scene.worker.address
    warnings = [
        event for event in scene.events("policy") if event["metadata"]["namespace"] == scene.namespace
    ]
    assert [(event["type"], event["reason"]) for event in warnings] == [("Warning", "GatewayNotFound")]
