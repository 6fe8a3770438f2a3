import pytest

import pbftnet
from pbftnet.admin.reconfigure import approve_change
from tests.daemons.commands import cli, succeed, until


async def executed(node, request):
    events = node.events()
    await node.client.submit(request)
    async for event in events:
        if isinstance(event, pbftnet.Executed) and event.requests:
            return event
    raise AssertionError("the node stopped")


@pytest.fixture
async def history(config, members):
    """Receipts from before and after a change of members, and the file of the later epoch."""
    async with members(config, 0, 1, 2, 3) as (node, *_):
        first = await executed(node, ["put", "a", 10**30])
        fresh = node.receipt(first)
        _, later = await approve_change(config, pbftnet.Change(remove=3))
        await until(lambda: node.committee.epoch == 1)
        second = await executed(node, ["put", "b", "two"])
        return fresh, node.receipt(first), node.receipt(second), later


async def test_the_founding_file_alone_verifies_receipts_of_every_epoch(config, history, tmp_path):
    fresh, settled, second, later = history
    receipt = pbftnet.verify_receipt(fresh, config)
    assert receipt.requests == [(config.committee.by_id[0].public_key, ["put", "a", 10**30])]
    assert (receipt.epoch, receipt.is_final) == (0, False) and len(receipt.signers) >= 3
    assert pbftnet.verify_receipt(settled, config).is_final
    assert pbftnet.verify_receipt(second, config) == pbftnet.verify_receipt(second, later)
    with pytest.raises(pbftnet.InvalidReceipt, match="Use a file of epoch 0"):
        pbftnet.verify_receipt(fresh, later)

    (file := tmp_path / "receipt").write_bytes(second)
    assert "node-0: ['put', 'b', 'two']" in (await succeed("verify", file)).out
    stranger = pbftnet.found_committee(tmp_path / "other")
    assert (await cli("verify", file, "--config", stranger.path)).is_one_line_error(1, "not signed")


async def test_a_receipt_cut_short_or_changed_anywhere_is_refused(config, history):
    data = history[2]
    for at in range(len(data)):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]):
            with pytest.raises(pbftnet.InvalidReceipt):
                pbftnet.verify_receipt(damaged, config)
