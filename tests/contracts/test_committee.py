"""The meta contract's members, views, handovers and admissions."""

import pytest
from msgspec.structs import replace

from pbftnet import ConfigError
from pbftnet.protocol.wire.committee import quorum_size
from pbftnet_chain import Role, discover
from pbftnet_chain.contracts.eip712 import admissions_digest, handover_digest, view_digest
from tests.chain.world import funded_keys, make_members, open_world, refused


def view_votes(world, signers, view, epoch=0):
    return [k.sign(view_digest(world.chain.id, world.meta.address, epoch, view)) for k in signers]


def consents(world, signers, members, epoch=1):
    digest = handover_digest(world.chain.id, world.meta.address, epoch, members)
    return [key.sign(digest) for key in signers]


@pytest.mark.parametrize("nodes", [1, 2, 3, 4, 5, 6, 7, 10, 64])
async def test_the_view_moves_at_exactly_the_librarys_quorum(devnet, nodes):
    async with open_world(devnet, nodes) as world:
        *early, last = world.members[: quorum_size(nodes)]
        if early:
            await world.meta.change_view(early[0], 0, 2, view_votes(world, early[1:], 2))
        assert (await world.meta.view()).view == 0
        await world.meta.change_view(last, 0, 2)
        assert (await world.meta.view()).view == 2


async def test_a_member_votes_once_for_a_view_that_it_names(world):
    first, second, third, fourth = world.members
    for key, view in [(first, 1), (first, 1), (first, 1), (second, 5), (third, 5)]:
        await world.meta.change_view(key, 0, view)
    assert (await world.meta.view()).view == 0

    await world.meta.change_view(fourth, 0, 5)
    await world.meta.change_view(first, 0, 1, view_votes(world, world.members, 1))

    primary = world.committee.members[1]
    assert (await world.meta.view()).view == 5
    assert await world.meta.contract.read("getPrimaryAddress") == primary.account
    assert await world.meta.contract.read("getPrimaryIp") == primary.address


async def test_an_outsider_can_relay_votes_but_not_cast_one(world):
    (outsider,) = await world.accounts(1)
    with refused("not a member"):
        await world.meta.change_view(outsider, 0, 1)
    with refused("not a member's signature"):
        await world.meta.change_view(outsider, 0, 2, view_votes(world, world.quorum, 1))
    await world.meta.change_view(outsider, 0, 1, view_votes(world, world.quorum, 1))
    assert (await world.meta.view()).view == 1


async def test_a_handover_needs_a_quorum_and_voids_the_old_members(world, rpc):
    keys = await funded_keys(world.chain, 4)
    members, relay = make_members(keys, first_id=4), keys[0]
    await world.meta.change_view(relay, 0, 3, view_votes(world, world.quorum, 3))
    with refused("too few"):
        await world.meta.hand_over(relay, 1, members, consents(world, world.members[:2], members))
    with refused("not a member's"):
        await world.meta.hand_over(relay, 1, members, consents(world, keys, members))
    with refused("not a member's"):
        await world.meta.hand_over(relay, 1, members[:1], consents(world, world.quorum, members))

    await world.meta.hand_over(relay, 1, members, consents(world, world.quorum, members))

    found = (await discover(rpc, world.meta.address)).committee
    assert (found.id, found.epoch, found.members) == (world.committee.id, 1, members)
    assert (await world.meta.view()).view == 0
    with refused("wrong epoch"):
        await world.meta.hand_over(relay, 1, members, consents(world, world.quorum, members))
    with refused("not a member"):
        await world.meta.change_view(world.members[0], 1, 1)
    with refused("wrong epoch"):
        await world.meta.change_view(relay, 0, 1)


@pytest.mark.parametrize("account", ["", "0x" + "00" * 20, "the first member's"])
async def test_nobody_can_sign_a_handover_that_the_contract_would_refuse(devnet, account):
    async with open_world(devnet) as world:
        first, second, *_ = world.committee.members
        account = first.account if account == "the first member's" else account
        with pytest.raises(ConfigError, match="account"):
            consents(world, world.quorum, [first, replace(second, account=account)])


async def test_separate_operators_admit_and_remove_by_quorum(world):
    (trainer,) = await world.accounts(1)
    first, second, third, fourth = world.members
    accounts = [trainer.address]

    for key in (first, first, second):
        assert await world.meta.admit([key], Role.TRAINER, accounts) == {trainer.address: False}
    for key in (third, fourth):
        assert await world.meta.admit([key], Role.TRAINER, accounts) == {trainer.address: True}
    assert not await world.meta.is_admitted(trainer.address, Role.PUBLISHER)

    await world.meta.admit([first, second], Role.TRAINER, accounts, remove=True)
    assert await world.meta.is_admitted(trainer.address, Role.TRAINER)
    await world.meta.admit([fourth], Role.TRAINER, accounts, remove=True)
    assert not await world.meta.is_admitted(trainer.address, Role.TRAINER)


async def test_old_votes_cannot_readmit_a_removed_account(world):
    (trainer,) = await world.accounts(1, Role.TRAINER)
    await world.meta.admit(world.quorum, Role.TRAINER, [trainer.address], remove=True)

    admission = [(trainer.address, Role.TRAINER, 0)]
    digest = admissions_digest(world.chain.id, world.meta.address, 0, admission)
    signatures = b"".join(key.sign(digest) for key in world.quorum)
    await world.meta.contract.send(trainer, "voteAdmissions", 0, admission, signatures)
    await world.meta.admit(world.members[3:], Role.TRAINER, [trainer.address])

    assert not await world.meta.is_admitted(trainer.address, Role.TRAINER)
