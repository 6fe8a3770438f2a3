"""Real nodes carry their views and handovers to the meta contract."""

import asyncio
import contextlib
import logging
from dataclasses import replace

import msgspec
import pytest

import pbftnet
from pbftnet import Change, NotEndorsed
from pbftnet.admin.bootstrap import free_addresses
from pbftnet_chain import (
    ChainKey,
    anchor,
    deploy,
    discover,
    open_meta,
    vet_approval,
)
from pbftnet_chain.contracts.eip712 import handover_digest
from pbftnet_chain.keys import load_member_key
from tests.chain.providers import run_proxy
from tests.chain.services import until


class Counter(pbftnet.Application):
    total = 0

    def execute(self, request, context):
        self.total += request
        return self.total

    def snapshot(self):
        return self.total

    def restore(self, state):
        self.total = state


@contextlib.asynccontextmanager
async def anchored(config, ids):
    async def run(id, started):
        vet = vet_approval(config)
        async with pbftnet.serve(config, id=id, app=Counter(), vet_approval=vet) as node:
            started.set_result(node)
            await anchor(node)

    async with asyncio.TaskGroup() as group:
        starts = {id: asyncio.get_running_loop().create_future() for id in ids}
        tasks = [group.create_task(run(id, started)) for id, started in starts.items()]
        yield {id: await started for id, started in starts.items()}
        for task in tasks:
            task.cancel()


async def chain_shows(rpc, config, condition):
    async with open_meta(replace(config, chain={**config.chain, "rpc": rpc})) as meta:

        async def holds():
            return condition(seen := await meta.view()) and seen

        return await until(holds)


async def approve(config, nodes, change):
    for node in nodes:
        await node.client.approve(change)


def sign_handover(config, id, successor):
    deployed = config.chain["chain_id"], config.chain["meta"]
    digest = handover_digest(*deployed, successor.epoch, successor.members)
    return load_member_key(config, id).sign(digest)


async def test_with_seven_members_and_two_primaries_down_the_contract_shows_view_2(rpc, tmp_path):
    config = await deploy(pbftnet.found_committee(tmp_path, 7), rpc=rpc)
    async with anchored(config, range(2, 7)) as nodes:
        async with pbftnet.connect(
            await discover(rpc, config.chain["meta"], path=config.path), key="client"
        ) as client:
            assert await client.submit(5, timeout=120) == 5
        seen = await chain_shows(rpc, config, lambda seen: seen.view == nodes[2].view)
        assert (seen.view, seen.primary) == (2, config.committee.members[2])


async def test_changes_of_members_during_an_outage_reach_the_contract(rpc, tmp_path, caplog):
    async with run_proxy(rpc) as proxy:
        config = await deploy(pbftnet.found_committee(tmp_path, 5), rpc=proxy.url)
        proxy.down = True
        async with anchored(config, range(5)) as nodes:
            staying = [nodes[id] for id in (0, 1, 2, 3)]
            await approve(config, staying, Change(remove=4))
            await until(lambda: all(node.committee.epoch == 1 for node in staying))
            await approve(config, staying[:3], Change(remove=3))
            await until(lambda: all(node.committee.epoch == 2 for node in staying[:3]))
            assert await nodes[0].client.submit(1) == 1
            await until(lambda: "the chain is not following" in caplog.text)
        assert (await chain_shows(rpc, config, bool)).committee.epoch == 0

        # The operators restart with a file in which an address has been mended since they signed.
        first, *rest = config.committee.members
        moved = msgspec.structs.replace(first, address=free_addresses(1)[0])
        mended = replace(
            config, committee=msgspec.structs.replace(config.committee, members=(moved, *rest))
        )
        async with anchored(mended, range(3)):
            proxy.down = False
            seen = await chain_shows(rpc, config, lambda seen: seen.committee.epoch == 2)
    assert seen.committee.members == config.committee.members[:3]
    assert not [record for record in caplog.records if record.levelno > logging.WARNING]


async def test_an_approval_that_the_contract_would_refuse_is_not_counted(devnet, tmp_path):
    config = await deploy(pbftnet.found_committee(tmp_path, 4), rpc=devnet)
    change = Change(remove=3)
    successor = change.successor(config.committee)
    wrong = [b"short", ChainKey.generate().sign(bytes(32)), sign_handover(config, 1, successor)]
    vet, member = vet_approval(config), config.committee.members[0]
    assert [await vet(successor, member, attachment) for attachment in wrong] == [False] * 3
    assert await vet(successor, member, sign_handover(config, 0, successor))

    async with anchored(config, range(4)) as nodes:
        with pytest.raises(NotEndorsed):
            await nodes[0].client.approve(change, wrong[-1])


async def test_no_chain_signature_exists_for_a_change_that_operators_dropped(devnet, tmp_path):
    config = await deploy(pbftnet.found_committee(tmp_path, 5), rpc=devnet)
    dropped, made = Change(remove=3), Change(remove=4)
    async with anchored(config, range(5)) as nodes:
        await approve(config, [nodes[0], nodes[1], nodes[2]], dropped)
        with pytest.raises(NotEndorsed):
            signature = sign_handover(config, 4, dropped.successor(config.committee))
            await nodes[4].client.approve(dropped, signature)
        await approve(config, [nodes[id] for id in range(4)], made)
        seen = await chain_shows(devnet, config, lambda seen: seen.committee.epoch == 1)
        assert list(seen.committee.by_id) == list(nodes[0].committee.by_id) == [0, 1, 2, 3]
    logs = b"".join(path.read_bytes() for path in config.data_path(4).glob("log-*"))
    for id in range(3):
        assert sign_handover(config, id, dropped.successor(config.committee)) not in logs
    signatures = [sign_handover(config, id, made.successor(config.committee)) for id in range(5)]
    assert sum(signature in logs for signature in signatures) >= 4
