"""Every decoder of the core as a function of bytes that may fail in one way only.

The property tests call these briefly. For a long, coverage-guided run:

    pip install atheris && python -m tests.protocol.decoders -max_total_time=300
"""

import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

if __name__ == "__main__":
    import atheris

    with atheris.instrument_imports(include=["pbftnet"]):
        import pbftnet.p2p.framing
        import pbftnet.simulation  # noqa: F401

from pbftnet import Change
from pbftnet.errors import ProtocolError, StorageError
from pbftnet.p2p.framing import MessageReader
from pbftnet.protocol.wire import messages as m
from pbftnet.protocol.wire.encoding import encode
from pbftnet.protocol.wire.values import decode_value, new_encoder
from pbftnet.simulation import Simulation
from pbftnet.simulation.workloads import VettedJournal
from tests.protocol.stories import commit, mute, record


def busy_cluster():
    """One that has seen every kind of message. `cluster.sent` has them."""
    cluster = Simulation(app=VettedJournal, snapshot_after_bytes=1, checkpoint_interval=2)
    cluster.sent = record(cluster, object)
    cluster.crash(3)
    commit(cluster, *range(10))
    cluster.restart(3)
    cluster.client().query(), cluster.submit({"valid": True}, endorse=True)
    cluster.approve(Change(remove_client="bob"))
    cluster[0].driver.resign()
    cluster.run_until_quiet()
    mute(cluster, 3)
    cluster.client("carol").mischief = "forged"
    return cluster


@cache
def samples():
    by_kind = {}
    for _, _, message in busy_cluster().sent:
        by_kind.setdefault(type(message), []).append(encode(message))
    return [each for kind in by_kind.values() for each in (kind[0], kind[len(kind) // 2], kind[-1])]


def deliver(cluster, data):
    """As from faulty member 3 or faulty client carol, to the primary, a backup and a client."""
    for node in (cluster[0], cluster[1]):
        with suppress(ProtocolError):
            node.run(node.life, node.from_peer, 3, m.decode_peer_message(data))
        with suppress(ProtocolError):
            message, caller = m.decode_from_client(data), cluster.client("carol").caller
            if not isinstance(message, m.AskReport):
                node.run(node.life, node.from_client, caller, message, False)
    with suppress(ProtocolError):
        cluster.client().receive(3, m.decode_to_client(data))


def read_value(data):
    with suppress(ValueError):
        decode_value(new_encoder()(decode_value(data)))


def read_frames(data):
    with suppress(ProtocolError):
        reader = MessageReader(1 << 16)
        for part in (data[:7], data[7:]):
            list(reader.feed(part))


@cache
def stopped_cluster():
    cluster = Simulation(snapshot_after_bytes=1)
    commit(cluster, *range(10))
    cluster.run_for(0.1)
    cluster.crash(1, loses_power=False)
    cluster[1].store.close()
    return cluster, {name: bytes(data) for name, data in cluster[1].disk.files.items()}


def open_overwritten(file, offset, data):
    """Returns the requests that a node recovers after `data` lands in a file; None if it stops."""
    cluster, files = stopped_cluster()
    node = cluster[1]
    node.disk.files = {name: bytearray(content) for name, content in files.items()}
    victim = node.disk.files[sorted(files)[file % len(files)]]
    offset %= len(victim)
    victim[offset : offset + len(data)] = data
    try:
        node.start()
    except StorageError:
        return None
    finally:
        node.crash(loses_power=False)
    return node.executed


fuzzed_cluster = cache(busy_cluster)


def fuzz(data):
    read_value(data), read_frames(data), deliver(fuzzed_cluster(), data)
    if data[:1] == b"\xc1" and len(data) > 4:
        open_overwritten(data[1], int.from_bytes(data[2:4]), data[4:])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for number, sample in enumerate([*samples(), b"\xc1\0\0\0x"]):
            Path(corpus, str(number)).write_bytes(sample)
        atheris.Setup([*sys.argv, corpus], fuzz)
        atheris.Fuzz()
