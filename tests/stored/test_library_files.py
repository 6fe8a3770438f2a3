"""The library opens what release 0.1.0 stored."""

import pbftnet
from tests.library.apps import Toolbox
from tests.stored.committees import STORED, copy_committee, serving


async def test_a_committee_stored_in_format_1_opens_whole(tmp_path):
    config = copy_committee("format-1", tmp_path)
    for id in config.committee.by_id:
        pbftnet.Key(bytes([id]) * 32).save(config.node_key_path(id))
    async with serving(config, Toolbox) as nodes:
        for node in nodes:
            assert node.app.items == [10**30, "keyed", "after the snapshot"]
            assert (node.committee.epoch, len(node.handovers)) == (1, 1) and node.view >= 1
        async with pbftnet.connect(config, pbftnet.Key(b"c" * 32)) as client:
            repeat = await client.submit(["append", "keyed"], idempotency_key="k")
            assert repeat == [10**30, "keyed"]
            assert len(await client.submit(["append", "new"])) == 4


async def test_a_killed_committee_keeps_its_state_and_its_idempotency_keys(tmp_path):
    config = copy_committee("killed", tmp_path)
    async with serving(config, pbftnet.KeyValue), pbftnet.connect(config) as client:
        assert await client.submit(["delete", "k0"], idempotency_key="once") is True
        names = ["big", *(f"k{n}" for n in range(40))]
        values = [await client.query(["get", name]) for name in names]
        assert values == [10**30, "again", *range(1, 40)]


def test_a_receipt_verifies():
    receipt = pbftnet.verify_receipt((STORED / "killed/receipt").read_bytes(), STORED / "killed")
    assert [each.request for each in receipt.requests] == [["put", "big", 10**30]]
    assert receipt.is_final
