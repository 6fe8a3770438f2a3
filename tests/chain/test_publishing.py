"""However publishing is interrupted or repeated, the escrow is paid once."""

import asyncio

import pytest

from pbftnet import ConfigError
from pbftnet_chain import (
    ChainSettings,
    OutOfFunds,
    Role,
    TaskSettings,
    cid_of,
    open_meta,
    publish_task,
    store_at,
)
from tests.chain.providers import run_proxy
from tests.chain.services import until
from tests.chain.world import TERMS, open_world

SEND = "eth_sendRawTransaction"
WEIGHTS = b"the initial model"


class Publisher:
    """Each run has a connection of its own, as a command has."""

    def __init__(self, world, proxy, key, folder):
        self.world, self.proxy, self.key, self.folder = world, proxy, key, folder

    async def run(self, confirmations=0, label="", **terms):
        table = {"meta": self.world.meta.address, "confirmations": confirmations}
        async with (
            open_meta(ChainSettings(rpc=self.proxy.url, bump_seconds=0.05, **table)) as meta,
            store_at(self.folder, user="publisher") as store,
        ):
            meta.chain.poll_seconds = 0.005
            settings = TaskSettings(**TERMS | terms)
            return await publish_task(meta, store, self.key, settings, WEIGHTS, label=label)

    async def interrupt_once_sent(self, **options):
        attempt = asyncio.create_task(self.run(**options))
        nonce = ("eth_getTransactionCount", self.key.address, "pending")
        await until(lambda: self.world.chain.rpc.quantity(*nonce))
        attempt.cancel()
        await asyncio.wait([attempt])
        self.proxy.seen.clear()

    @property
    def files(self):
        return {path.name for path in self.folder.glob("baf*")}


@pytest.fixture
async def publisher(anvil, tmp_path):
    async with open_world(anvil) as world, run_proxy(anvil) as proxy:
        yield Publisher(world, proxy, *await world.accounts(1, Role.PUBLISHER), tmp_path / "store")


async def test_a_repeat_names_the_same_task_and_a_label_makes_another(publisher):
    first, again = await publisher.run(), await publisher.run()
    assert again.address == first.address and publisher.proxy.seen.count(SEND) == 1
    assert publisher.files == {first.settings.initial_model}
    assert first.settings.plain_model == cid_of(WEIGHTS)
    assert WEIGHTS not in (publisher.folder / first.settings.initial_model).read_bytes()
    assert (await publisher.run(label="second")).address != first.address


async def test_a_run_after_an_interrupted_one_waits_for_its_confirmation(publisher):
    request = publisher.world.chain.rpc.request
    await request("anvil_mine", 3)
    await publisher.interrupt_once_sent(confirmations=3)
    second = asyncio.create_task(publisher.run(confirmations=3))
    await until(lambda: publisher.proxy.seen.count("eth_getCode") > 6 or second.done())
    assert not second.done()
    await request("anvil_mine", 3)
    assert [(await second).address] == await publisher.world.meta.all_tasks()
    assert SEND not in publisher.proxy.seen


async def test_a_run_while_the_first_transaction_still_waits_pays_nothing_more(publisher):
    request = publisher.world.chain.rpc.request
    await request("evm_setAutomine", False)
    await publisher.interrupt_once_sent()
    second = asyncio.create_task(publisher.run())
    await until(lambda: SEND in publisher.proxy.seen)
    await request("evm_mine")
    await request("evm_setAutomine", True)
    task = await second
    assert await publisher.world.meta.all_tasks() == [task.address]
    assert task.settings.initial_model in publisher.files


async def test_receipts_far_behind_the_nonce_do_not_make_a_paid_task_look_refused(publisher):
    publisher.proxy.receipt_lag_s = 3600
    attempt = asyncio.create_task(publisher.run())
    await until(lambda: publisher.proxy.seen.count("eth_getTransactionReceipt") > 30)
    publisher.proxy.receipt_lag_s = 0
    assert [(await attempt).address] == await publisher.world.meta.all_tasks()


async def test_a_refused_task_leaves_no_file_behind(publisher):
    with pytest.raises(OutOfFunds):
        await publisher.run(budget="5000 ether")
    with pytest.raises(ConfigError, match="would not pay"):
        await publisher.run(fee=1)
    assert publisher.files == set()
