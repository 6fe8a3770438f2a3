"""Committees of release 0.1.0 that were cut off at awkward moments go on under this one."""

import lzma

import msgpack
import msgspec
import pytest

from pbftnet.protocol.wire.records import Origin
from pbftnet.simulation import Simulation
from pbftnet.simulation.disk import SimulatedDisk
from pbftnet.simulation.workloads import VettedJournal
from tests.protocol.stories import commit
from tests.stored.committees import STORED


def resumed(stored):
    cluster = Simulation(4, VettedJournal, idempotency_keys=3)
    # These monitors would need to have seen the earlier calls and votes.
    votes = cluster.scene.votes
    cluster.calls.on_execute = votes.on_sent = votes.on_entered = lambda *_: None
    cluster.calls.on_result = lambda call, value, failure: setattr(call, "done", True)
    votes._histories = stored["histories"].copy()
    for id in list(cluster.nodes):
        cluster.crash(id)
    for id, kept in stored["nodes"].items():
        origin = msgspec.msgpack.decode(kept["origin"], type=Origin)
        node = cluster.nodes.setdefault(id, cluster._new_node(id, origin))
        node.disk = SimulatedDisk()
        for name, content in kept["files"].items():
            node.disk.append(name, content)
            node.disk.sync(name)
        node.disk.sync_names()
    return cluster


@pytest.mark.parametrize("restarts_again", [False, True])
@pytest.mark.parametrize("path", sorted(STORED.glob("cut-off/*.xz")), ids=lambda path: path.stem)
def test_it_derives_the_same_history_and_goes_on(path, restarts_again):
    stored = msgpack.unpackb(lzma.decompress(path.read_bytes()), strict_map_key=False)
    cluster = resumed(stored)
    for id in list(cluster.nodes):
        cluster.restart(id)
        if restarts_again and id % 2:
            cluster.stop(id)
            cluster.restart(id)
    cluster.run_for(0.1)
    commit(cluster, *["x" * 150] * 20, client="alice.2")
    cluster.run_for(2)

    members = [cluster[id] for id in cluster.committee.by_id]
    assert not any(node.status.problems for node in members)
    assert len({(node.status.history, node.store.snapshot.manifest) for node in members}) == 1
    assert members[0].status.requests >= len(stored["acknowledged"]) + 20
    assert members[0].status.stable.sequence > max(stored["histories"])
