"""Who may connect to a worker. Every address here is a loopback one, and every server is the test's own."""

import ipaddress
import json
import socket
from pathlib import Path

import pytest

from framework.hardware.peers import allowed_networks, listening_only_to
from tests.support import config_flag, finish, refused, small, start, tf_configs, wait_until


def connects(source, port):
    try:
        socket.create_connection(("127.0.0.1", port), timeout=1, source_address=(source, 0)).close()
    except TimeoutError:
        return False
    return True


@pytest.mark.slow
def test_a_server_hears_its_networks_only_and_no_one_before_it_is_filtered():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    networks = [ipaddress.ip_network(each) for each in ("::1", "127.0.0.1", "127.0.1.0/24")]
    with listening_only_to(networks, port):
        is_dual = socket.has_dualstack_ipv6()  # It listens as gRPC does.
        family = socket.AF_INET6 if is_dual else socket.AF_INET
        server = socket.create_server(("", port), family=family, reuse_port=True, dualstack_ipv6=is_dual)
        assert not connects("127.0.0.2", port)
    with server:
        assert [connects(source, port) for source in ("127.0.0.1", "127.0.1.9", "127.0.0.2")] == [True, True, False]


def test_the_networks_are_the_workers_own_and_those_that_are_listed(monkeypatch):
    assert list(map(str, allowed_networks(["127.0.0.1:1", "127.0.0.3:2"], 1))) == ["127.0.0.1/32", "127.0.0.3/32"]
    monkeypatch.setenv("STILLHOUSE_PEERS", "127.0.1.7/24, ::1")
    assert list(map(str, allowed_networks(["127.0.0.1:1"], 1))) == ["127.0.0.1/32", "127.0.1.0/24", "::1/128"]
    monkeypatch.setenv("STILLHOUSE_PEERS", "node1")
    with refused("STILLHOUSE_PEERS", "node1"):
        allowed_networks(["127.0.0.1:1"], 1)


@pytest.mark.slow
def test_real_workers_train_together_and_shut_out_another_address():
    configs, flag = tf_configs(2), config_flag(small(schedule={"name": "stalling", "stall_at": 2}))
    pair = [start(flag, "--workdir=run", TF_CONFIG=each) for each in configs]
    try:
        wait_until(Path("stalled").exists, *pair)
        for address in json.loads(configs[0])["cluster"]["worker"]:
            port = int(address.rpartition(":")[2])
            assert connects("127.0.0.1", port) and not connects("127.0.0.2", port)
        wait_until(lambda: Path("stalled").unlink(missing_ok=True) or Path("run/summary.json").exists())
        assert json.loads(finish(pair[0]).stdout)["steps"] == 8
    finally:
        for process in pair:
            process.kill()
