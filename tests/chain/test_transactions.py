"""The client under lost replies, outages, stuck transactions and reorgs."""

import asyncio
import logging

import pytest

from pbftnet import ConfigError
from pbftnet_chain import (
    Award,
    ChainKey,
    ChainSettings,
    ChainUnavailable,
    Meta,
    OutOfFunds,
    Unconfirmed,
    open_chain,
    open_meta,
)
from pbftnet_chain.evm import rpc as rpc_module
from pbftnet_chain.evm.transactions import Transaction
from tests.chain.providers import run_proxy
from tests.chain.services import run_anvil, until
from tests.chain.world import funded_keys, open_world

SEND = "eth_sendRawTransaction"


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(rpc_module, "OUTAGE_PATIENCE_S", 0.1)


@pytest.fixture
async def proxy(rpc):
    async with run_proxy(rpc) as proxy:
        yield proxy


class Payment:
    """A plain transfer, which unlike the contracts' calls would show if it ran twice."""

    def __init__(self, chain, key):
        self.chain, self.key, self.payee = chain, key, ChainKey.generate().address
        chain.poll_seconds = 0.005

    def start(self, **options):
        transaction = Transaction(self.chain, self.key, self.payee, b"", 1)
        return asyncio.create_task(transaction.send(**options))

    async def count(self):
        return await self.chain.balance(self.payee)


async def payment(chain):
    return Payment(chain, *await funded_keys(chain, 1))


async def pooled(chain):
    pool = (await chain.rpc.request("txpool_content"))["pending"]
    return [transaction for by_nonce in pool.values() for transaction in by_nonce.values()]


@pytest.mark.parametrize("loss", ["lost_replies", "lost_requests"])
@pytest.mark.parametrize("times", [1, 5])
async def test_a_transaction_runs_once_whatever_is_lost(proxy, loss, times):
    async with open_chain(ChainSettings(rpc=proxy.url)) as chain:
        pay = await payment(chain)
        await chain.check_readable()
        setattr(proxy, loss, {SEND: times, "eth_getTransactionReceipt": times})
        assert (await pay.start()).succeeded
        assert await pay.count() == 1


async def test_one_key_sends_many_at_once_and_from_two_connections(rpc):
    settings = ChainSettings(rpc=rpc)
    async with open_chain(settings) as first, open_chain(settings) as second:
        one = await payment(first)
        other = Payment(second, one.key)
        await asyncio.gather(*(pay.start() for pay in (one, other) for _ in range(4)))
        assert (await one.count(), await other.count()) == (4, 4)


async def test_identical_settlements_race_harmlessly(world):
    task, _, trainers = await world.task(1)
    await world.upload(task, trainers)
    settlement = await world.propose(task, [Award(trainers[0].address, 0, 100)])
    sends = (task.settle(key, settlement, world.sign(settlement)) for key in world.members)
    assert sum(receipt is not None for receipt in await asyncio.gather(*sends)) == 1
    assert (await task.funds()).claimable == 100


async def test_rate_limits_are_waited_out_and_logs_come_in_pages(proxy):
    async with open_world(proxy.url) as world:
        task, _, trainers = await world.task(1)
        for _ in range(3):
            await world.play_round(task, trainers)
        proxy.rate_limited, proxy.max_log_blocks = 3, 2
        assert [settled.round for settled in await task.history()] == [1, 2, 3]
        assert proxy.seen.count("eth_getLogs") > 5


async def test_an_outage_is_named_without_the_urls_secret(proxy, caplog):
    caplog.set_level(logging.DEBUG)
    settings = ChainSettings(rpc=f"{proxy.url}/v3/hunter2", chain_id=31337)
    proxy.down = True
    async with open_chain(settings) as chain:
        with pytest.raises(ChainUnavailable, match="cannot reach the chain at 127") as raised:
            await chain.heads.confirmed()
        proxy.down = False
        await chain.heads.confirmed()
    assert "hunter2" not in f"{raised.value} {caplog.text} {settings!r}"


async def test_an_account_without_gas_money_is_told_so_and_recovers(world):
    task, _, (trainer,) = await world.task(1)
    for wei in (0, 10**9):
        await world.chain.rpc.request("anvil_setBalance", trainer.address, hex(wei))
        with pytest.raises(OutOfFunds, match=trainer.address):
            await world.upload(task, [trainer])
    await world.chain.fund(trainer.address)
    await world.upload(task, [trainer])
    assert (await task.status()).upload_count == 1


async def test_no_escrow_goes_to_a_wrong_chain_or_an_empty_address(world, rpc):
    (publisher,) = await world.accounts(1)
    async with open_meta(ChainSettings(rpc=rpc, meta=world.meta.address, chain_id=1)) as meta:
        with pytest.raises(ConfigError, match="serves chain 31337"):
            await meta.check()
    task, _, _ = await world.task(0)
    with pytest.raises(ConfigError, match="no pbftnet meta contract"):
        await Meta(world.chain, task.address).check()
    world.meta = Meta(world.chain, ChainKey.generate().address)
    with pytest.raises(ConfigError, match="no meta contract"):
        await world.task(0, publisher)
    assert await world.chain.balance(world.meta.address) == 0


async def test_the_offer_does_not_rise_while_the_chain_makes_no_blocks(anvil):
    async with open_chain(ChainSettings(rpc=anvil, bump_seconds=0.001)) as chain:
        pay, request, offers = await payment(chain), chain.rpc.request, []

        async def recording(method, *params):
            if method == SEND:
                offers.append(params)
            return await request(method, *params)

        chain.rpc.request = recording
        await request("evm_setAutomine", False)
        sending = pay.start()
        await until(lambda: len(offers) >= 4)
        assert len(set(offers)) == 1
        await request("evm_mine")
        await sending
        assert await pay.count() == 1


async def test_a_stuck_transaction_is_bumped_up_to_the_ceiling_and_runs_once(anvil):
    async with open_chain(ChainSettings(rpc=anvil, bump_seconds=0.02, max_fee_gwei=20)) as chain:
        pay = await payment(chain)
        await chain.rpc.request("evm_setAutomine", False)
        sending = pay.start()
        first = int((await until(lambda: pooled(chain)))[0]["maxFeePerGas"], 16)

        async def bumped():
            # A block that is too small for it.
            await chain.rpc.request("evm_setBlockGasLimit", hex(20_000))
            await chain.rpc.request("evm_mine")
            await chain.rpc.request("evm_setBlockGasLimit", hex(30_000_000))
            return [t for t in await pooled(chain) if int(t["maxFeePerGas"], 16) >= 17 * 10**9]

        assert first < int((await until(bumped))[0]["maxFeePerGas"], 16) <= 20 * 10**9
        await chain.rpc.request("evm_mine")
        await sending
        await chain.rpc.request("evm_mine")
        assert await pay.count() == 1


async def test_a_transaction_left_stuck_by_an_earlier_run_is_replaced(anvil):
    async with open_chain(ChainSettings(rpc=anvil, bump_seconds=0.02)) as chain:
        old = await payment(chain)
        await chain.rpc.request("evm_setAutomine", False)
        with pytest.raises(Unconfirmed, match="may yet take effect"):
            await old.start(timeout=0.2)
        new = Payment(chain, old.key)
        sending = new.start()

        async def replaced():
            return [t["to"] for t in await pooled(chain)] == [new.payee.lower()]

        await until(replaced)
        await chain.rpc.request("evm_mine")
        await sending
        assert (await old.count(), await new.count()) == (0, 1)


async def test_a_settlement_undone_by_a_reorg_is_unseen_and_then_made_once(anvil):
    async with open_world(anvil) as world:
        task, _, trainers = await world.task(1)
        await world.upload(task, trainers)
        await world.chain.rpc.request("anvil_mine", 3)
        world.chain.heads.confirmations = 3

        async def is_mined():
            return (await task.status(confirmed=False)).round == 2

        settling = asyncio.create_task(world.settle(task, [Award(trainers[0].address, 0, 100)]))
        await until(is_mined)
        undone = await world.chain.rpc.quantity("eth_blockNumber")
        assert (await task.status()).round == 1 and not settling.done()

        await world.chain.rpc.request("anvil_reorg", 1, [])
        await until(is_mined)
        await world.chain.rpc.request("anvil_mine", 3)
        receipt = await settling
        assert [settled.block for settled in await task.history()] == [receipt.block]
        assert receipt.block > undone
        assert (await task.funds()).claimable == 100


async def test_off_the_devnet_only_finalized_blocks_count(tmp_path):
    with run_anvil(tmp_path, "--chain-id", "1", "--slots-in-an-epoch", "4") as url:
        async with open_chain(ChainSettings(rpc=url)) as chain:
            pay = Payment(chain, ChainKey.generate())
            await chain.rpc.request("anvil_setBalance", pay.key.address, hex(10**18))
            sending = pay.start()
            await until(pay.count)
            await chain.rpc.request("anvil_mine", 7, 12)
            assert await chain.heads.confirmed() == 0 and not sending.done()
            await chain.rpc.request("anvil_mine", 1, 12)
            assert (await sending).block == await chain.heads.confirmed()
            assert await chain.confirmation_seconds() >= 96
