"""What a quorum's signatures can and cannot do."""

from dataclasses import replace

import eth_abi
import pytest
from eth_account.messages import encode_typed_data
from eth_utils import keccak

from pbftnet import ConfigError
from pbftnet_chain import ONE, Award, ChainKey, Fault, Refusal, Settlement, cid_of, recover
from pbftnet_chain.contracts.eip712 import handover_digest
from pbftnet_chain.stores.cid import split_cid
from tests.chain.world import refused

CURVE_ORDER = 0xFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFEBAAEDCE6AF48A03BBFD25E8CD0364141
OTHER = cid_of(b"other")
HALF = ONE // 2


@pytest.fixture
async def closed(world):
    """A task with three uploads at a bid of 400, and a fair settlement for it."""
    task, _, trainers = await world.task()
    await world.upload(task, trainers, bid=400)
    return task, trainers, await world.propose(task, [Award(trainers[0].address, HALF, 400)])


def mirrored(signature):
    """The same signer's other valid signature on the same digest."""
    s = CURVE_ORDER - int.from_bytes(signature[32:64])
    return signature[:32] + s.to_bytes(32) + bytes([55 - signature[64]])


async def test_too_few_repeated_and_foreign_signatures_are_refused(world, closed):
    task, (trainer, *_), settlement = closed
    first, second, third = world.sign(settlement)
    for reason, signatures in [
        ("too few", []),
        ("too few", [first, second]),
        ("repeated", [first, second, first]),
        ("repeated", [first, second, mirrored(first)]),
        ("not a member's", [first, second, trainer.sign(settlement.digest())]),
        ("not a member's", [first, second, bytes(65)]),
        ("malformed", [first, second, third[:64]]),
    ]:
        with refused(reason):
            await task.settle(world.members[3], settlement, signatures)
    assert await task.settle(trainer, settlement, [third, first, second])


async def test_signatures_bind_every_part_of_a_settlement(world, closed):
    task, trainers, settlement = closed
    for change in [
        {"chain_id": 1},
        {"task": world.meta.address},
        {"epoch": 1},
        {"round": 2},
        {"uploads_digest": bytes(32)},
        {"previous_model": OTHER},
        {"model": OTHER},
        {"plain_model": OTHER},
        {"verdict": None},
        {"awards": ()},
        {"awards": (Award(trainers[1].address, HALF, 400),)},
        {"awards": (Award(trainers[0].address, ONE, 400),)},
        {"awards": (Award(trainers[0].address, HALF, 399),)},
        {"awards": (Award(trainers[0].address, HALF, 400, Fault.PROVEN),)},
    ]:
        with refused("not a member's"):
            await task.settle(trainers[0], settlement, world.sign(replace(settlement, **change)))


async def test_signatures_of_an_earlier_epoch_are_stale(world, closed):
    task, (trainer, *_), settlement = closed
    members = world.committee.members
    digest = handover_digest(world.chain.id, world.meta.address, 1, members)
    await world.meta.hand_over(trainer, 1, members, [key.sign(digest) for key in world.quorum])
    renewed = replace(settlement, epoch=1)

    with refused("wrong epoch"):
        await task.settle(trainer, settlement, world.sign(settlement))
    with refused("not a member's"):
        await task.settle(trainer, renewed, world.sign(settlement))
    assert await task.settle(trainer, renewed, world.sign(renewed))


async def test_a_settlement_sent_again_changes_nothing(world, closed):
    task, trainers, settlement = closed
    receipts = [await task.settle(key, settlement, world.sign(settlement)) for key in world.members]
    await world.upload(task, trainers, bid=400)
    with refused("not a member's"):
        await task.settle(trainers[0], replace(settlement, round=2), world.sign(settlement))

    assert receipts[1:] == [None] * 3
    assert await task.history() == [
        (1, receipts[0].block, settlement.model, settlement.verdict, 400, settlement.plain_model)
    ]
    assert (await task.account(trainers[0].address)).claimable == 400


async def test_even_a_quorum_cannot_overpay(world, closed):
    task, trainers, _ = closed
    a, b, c = (trainer.address for trainer in trainers)
    for reason, awards in [
        ("above the bid", [Award(a, 0, 401)]),
        ("over the budget", [Award(a, 0, 400), Award(b, 0, 400), Award(c, 0, 201)]),
        ("two awards", [Award(a, 0, 400), Award(a, 0, 400)]),
        ("without an upload", [Award(world.members[0].address, 0, 0)]),
    ]:
        with refused(reason):
            await world.settle(task, awards)
    await world.settle(task, [Award(a, ONE, 400), Award(b, -ONE, 400), Award(c, 0, 200)])

    with refused("has not closed"):
        await world.settle(task)
    await world.upload(task, trainers[:1])
    await world.pass_time(3600)
    with refused("without an upload"):
        await world.settle(task, [Award(b, 0, 400)])


@pytest.mark.parametrize(
    ("bits", "reason"), [(201, "score out of range"), (3 << 8, "unknown fault")]
)
async def test_an_award_cannot_spill_into_other_fields(world, closed, monkeypatch, bits, reason):
    task, (trainer, *_), _ = closed
    with pytest.raises(ConfigError, match="out of range"):
        await world.settle(task, [Award(trainer.address, ONE + 1)])
    monkeypatch.setattr(Award, "packed", lambda award: int(award.trainer, 16) << 96 | bits)
    with refused(reason):
        await world.settle(task, [Award(trainer.address, 0)])


async def test_even_a_quorum_cannot_give_the_publisher_a_model_for_nothing(world, closed):
    task, trainers, settlement = closed
    unpaid = replace(settlement, awards=(Award(trainers[0].address, ONE),))
    with refused(Refusal.UNPAID_MODEL):
        await task.settle(trainers[0], unpaid, world.sign(unpaid))


async def test_a_round_can_pay_its_verdict_and_keep_the_old_model(world, closed):
    task, (trainer, *_), fair = closed
    settlement = (await task.status()).settlement(epoch=0, awards=fair.awards)
    await task.settle(world.members[0], settlement, world.sign(settlement))

    status = await task.status()
    assert (status.round, status.model, status.verdict) == (2, task.settings.initial_model, None)
    assert await task.claim(trainer) == 400
    assert await world.meta.model_records(status.plain_model) == []


async def test_the_status_names_each_model_and_verdict_as_settled(world):
    task, publisher, trainers = await world.task(1)
    large, plain = cid_of(bytes(300_000)), cid_of(bytes(400_000))
    for cids in [(large, OTHER, OTHER), (None, None, None), (OTHER, plain, large)]:
        await world.upload(task, trainers)
        named = dict(zip(("model", "plain_model", "verdict"), cids, strict=True))
        awards = [Award(trainers[0].address, 0, 1)]
        settlement = (await task.status()).settlement(epoch=0, awards=awards, **named)
        receipt = await task.settle(world.members[0], settlement, world.sign(settlement))
        status = await task.status()
        assert (status.model, status.plain_model) == (cids[0] or large, cids[1] or OTHER)
        assert status.verdict == cids[2]
    records = await world.meta.model_records(plain)
    assert records == [(publisher.address, task.address, 3, receipt.block)]
    assert await world.meta.model_records(large) == []


def test_the_digest_is_what_a_wallet_computes_by_eip_712():
    key = ChainKey.generate()
    settlement = Settlement(10, key.address, 2, 3, b"u" * 32, OTHER, OTHER, OTHER, OTHER)
    cid = keccak(eth_abi.encode(["uint8", "bytes32"], split_cid(OTHER)))
    message = {"epoch": 2, "round": 3, "uploads": b"u" * 32}
    message |= {"previousModel": cid, "model": cid, "plainModel": cid, "verdict": cid}
    message["awards"] = keccak(eth_abi.encode(["uint256[]"], [[]]))
    fields = [
        {"name": k, "type": "uint256" if v in (2, 3) else "bytes32"} for k, v in message.items()
    ]
    domain = {"name": "pbftnet", "version": "1", "chainId": 10, "verifyingContract": key.address}
    signable = encode_typed_data(domain, {"Settlement": fields}, message)
    assert settlement.digest() == keccak(b"\x19" + b"".join(signable))


def test_recover_gives_the_signer_or_none():
    key, digest = ChainKey.generate(), keccak(b"digest")
    signature = key.sign(digest)
    assert recover(digest, signature) == key.address
    for junk in [None, "x" * 65, signature[:64], signature[:64] + b"\x01", b"\xff" * 64 + b"\x1b"]:
        assert recover(digest, junk) is None
    assert recover(digest, bytes(64) + b"\x1b") is None
