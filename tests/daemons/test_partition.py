"""Four hosts, as network namespaces on a bridge of their own."""

import os
import secrets
import subprocess
from pathlib import Path

import pytest

import pbftnet
from pbftnet.local.supervisor import COMMAND
from pbftnet_bench.harness.workloads import TALLY
from pbftnet_bench.operations import open_drill

CUT = """
table inet cut {
    chain input { type filter hook input priority 0; policy drop; }
    chain output { type filter hook output priority 0; policy drop; }
}
"""


def sh(*argv, text=None):
    subprocess.run(argv, input=text, text=True, check=True)


@pytest.fixture
def hosts(privileged):
    """Their names. This thread moves to a fifth, with the bridge, and nothing else is reachable."""
    prefix = f"pbftnet-{secrets.token_hex(4)}"
    names, hub = [f"{prefix}-{id}" for id in range(4)], f"{prefix}-hub"
    privileged("nft", "list", "tables")
    privileged("ip", "netns", "add", hub)
    own = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
    try:
        script = ["link add hub up type bridge", "address add 192.0.2.100/24 dev hub"]
        for id, name in enumerate(names):
            sh("ip", "netns", "add", name)
            script.append(f"link add to{id} up master hub type veth peer name eth0 netns {name}")
        sh("ip", "-n", hub, "-batch", "-", text="\n".join(script))
        for id, name in enumerate(names):
            script = f"address add 192.0.2.{id + 1}/24 dev eth0\nlink set eth0 up\nlink set lo up"
            sh("ip", "-n", name, "-batch", "-", text=script)
        with Path("/run/netns", hub).open() as namespace:
            os.setns(namespace.fileno())
        yield names
    finally:
        os.setns(own)
        os.close(own)
        for name in (*names, hub):
            subprocess.run(["ip", "netns", "delete", name], check=False)


async def test_cutting_off_the_primary_and_healing_the_cut_loses_nothing(hosts, tmp_path):
    addresses = [f"/ip4/192.0.2.{id + 1}/tcp/7400" for id in range(4)]
    config = pbftnet.found_committee(tmp_path, addresses=addresses, app=TALLY)
    async with open_drill(config, start=False) as drill:
        for id, host in enumerate(hosts):
            listen = ("--listen", "/ip4/0.0.0.0/tcp/7400")
            await drill.start(id, command=("ip", "netns", "exec", host, *COMMAND, "node", *listen))
        view = (await drill.settle()).view
        primary = config.committee.primary(view).id
        nft = ("ip", "netns", "exec", hosts[primary], "nft")

        async with drill.under_load(100), drill.step("cut and heal"):
            sh(*nft, "-f", "-", text=CUT)
            await drill.progress()
            during = await drill.until(lambda found: found.obstacle is None)
            assert during.view > view and primary not in during.reports
            sh(*nft, "delete", "table", "inet", "cut")

        assert await drill.audit() > 0
