"""Two nodes as two network namespaces, each with its own address and name."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest

from tests.hazards import using
from tests.recipes import Line
from tests.support.results import assert_identical

pytestmark = [pytest.mark.slurm, pytest.mark.slow]

# In the IPv6 case a node's own name gives a loopback address, as on Debian.
NETWORKS = {
    "IPv4": (["192.0.2.1", "192.0.2.2"], "/24", ""),
    "IPv6 only": (["2001:db8::1", "2001:db8::2"], "/64 nodad", "127.0.1.1 $name"),
}
ENTER = """#!/bin/sh
name=host$SLURM_NODEID
{{ echo "{own}"; grep -v "{skipped}" {hosts}; }} > {hosts}.$name
pid=$(echo {pids} | cut -d ' ' -f $((SLURM_NODEID + 1)))
exec nsenter --target $pid --net unshare --uts --mount sh -c \\
    'hostname $0 && mount --bind {hosts}.$0 /etc/hosts && SLURMD_NODENAME=$0 exec "$@"' $name "$@"
"""


class Listening(Line):
    def loss(self, model, batch):
        sockets = psutil.Process().net_connections()
        print("listens on", *{s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN})
        return super().loss(model, batch)


def ip(pid, words):
    command = ["nsenter", "--target", str(pid), "--net", "ip", "-json", *words.split()]
    return subprocess.check_output(command, text=True)


@pytest.fixture
def namespaces():
    """The ids of two processes that each hold a network of their own, joined by a link."""
    if os.geteuid():
        pytest.skip("only root can make network namespaces")
    with ExitStack() as stack:
        command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holders = [stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(2)]
        pids = [holder.stdout.readline() and holder.pid for holder in holders]
        ip(pids[0], f"link add wire type veth peer name wire netns {pids[1]}")
        yield pids


@pytest.mark.matrix(but=["IPv4"])
@pytest.mark.parametrize("network", NETWORKS)
def test_two_node_run_uses_the_link_and_listens_only_on_it(cli, slurm, namespaces, network):
    addresses, prefix, own = NETWORKS[network]
    for pid, address in zip(namespaces, addresses, strict=True):
        for order in (
            f"address add {address}{prefix} dev wire",
            "link set wire up",
            "link set lo up",
        ):
            ip(pid, order)
    hosts = cli.write(".hosts", "".join(f"{a} host{n}\n" for n, a in enumerate(addresses)))
    pids, skipped = " ".join(map(str, namespaces)), "$name" if own else "nothing"
    enter = cli.write(".enter", ENTER.format(own=own, skipped=skipped, hosts=hosts, pids=pids))
    enter.chmod(0o755)

    arguments = [*using(Listening), "train.steps=4", "strategy=fsdp"]
    inside = [f"cluster.container={enter}", f"cluster.python={sys.executable}", "hardware.nodes=2"]
    run = cli.train("run", *arguments, "cluster=slurm", "cluster.wait=true", *inside)
    assert_identical(run.weights, cli.train("local", *arguments, "hardware.devices=2").weights)
    for rank, address in enumerate(addresses):
        assert f"listens on {address}\n" in run.log(rank)
    assert "listens on 127.0.0.1\n" in cli.run("local").log()
    (wire,) = json.loads(ip(namespaces[0], "-statistics link show wire"))
    assert wire["stats64"]["rx"]["bytes"] > 10_000
