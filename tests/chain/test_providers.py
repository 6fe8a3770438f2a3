"""What real providers do: prune, lag, cap ranges, and report errors in their own ways."""

import asyncio
import contextlib
import datetime
import ssl

import pytest
from aiohttp import web
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from pbftnet_chain import (
    ChainKey,
    ChainSettings,
    ChainUnavailable,
    Meta,
    Reverted,
    Role,
    RpcError,
    Unconfirmed,
    open_chain,
)
from pbftnet_chain.evm import rpc as rpc_module
from pbftnet_chain.evm import transactions
from pbftnet_chain.evm.fees import MAX_TRANSACTION_GAS
from pbftnet_chain.evm.heads import FALLBACK_DEPTH
from pbftnet_chain.evm.transactions import Transaction
from tests.chain.providers import run_proxy, serve
from tests.chain.services import until
from tests.chain.world import open_world

SEND = "eth_sendRawTransaction"
PAYEE = ChainKey(b"\1" * 32).address


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(rpc_module, "OUTAGE_PATIENCE_S", 0)


@pytest.fixture
async def world(devnet):
    async with open_world(devnet) as world:
        yield world


@pytest.fixture
async def key(world):
    return world.members[0]


@pytest.fixture
def provider(world, devnet, monkeypatch):
    """Opens the world's chain through a proxy, with the defaults of a real network if asked."""

    @contextlib.asynccontextmanager
    async def connect(mode=None, *, real=False, **settings):
        if real:
            monkeypatch.setattr("pbftnet_chain.evm.client.DEVNET_CHAIN_ID", 0)
        async with (
            run_proxy(devnet, mode) as proxy,
            open_chain(ChainSettings(rpc=proxy.url, **settings)) as chain,
        ):
            chain.poll_seconds = 0.005
            yield proxy, chain

    return connect


def pay(chain, key):
    return Transaction(chain, key, PAYEE, b"", 1).send()


@pytest.mark.parametrize("mode", ["pruned state", "no finalized"])
async def test_without_finalized_state_a_depth_counts_and_the_user_is_told(
    world, provider, mode, caplog
):
    await world.chain.rpc.request("anvil_mine", 700)
    (trainer,) = await world.accounts(1, Role.TRAINER)
    async with provider(mode, real=True) as (_, chain):
        meta = Meta(chain, world.meta.address)
        await chain.rpc.request("anvil_mine", FALLBACK_DEPTH // 2)
        assert not await meta.is_admitted(trainer.address, Role.TRAINER)
        await chain.rpc.request("anvil_mine", FALLBACK_DEPTH // 2)
        assert await meta.is_admitted(trainer.address, Role.TRAINER)
    assert caplog.text.count(f"confirmed once {FALLBACK_DEPTH} follow it") == 1


@pytest.mark.parametrize(
    ("mode", "changes", "confirmations", "complaint"),
    [
        ("pruned state", {}, "finalized", "keeps no state 60. blocks back"),
        ("pruned state", {}, 200, "keeps no state 20. blocks back"),
        ("pruned state", {"kept_states": 2}, None, "keeps no state"),
        ("no finalized", {}, "finalized", "names no finalized block"),
        (None, {"refusals": {"eth_getLogs": "not on this plan"}}, None, "not on this plan"),
        (None, {"refusals": {"eth_getTransactionReceipt": "no index"}}, None, "no index"),
    ],
)
async def test_no_money_moves_if_the_result_could_not_be_read(
    world, key, provider, mode, changes, confirmations, complaint
):
    await world.chain.rpc.request("anvil_mine", 700)
    async with provider(mode, real=True, confirmations=confirmations) as (proxy, chain):
        vars(proxy).update(changes)
        with pytest.raises(RpcError, match=complaint):
            await pay(chain, key)
        assert SEND not in proxy.seen


async def test_a_slow_read_does_not_make_the_depth_smaller(world, provider):
    await world.chain.rpc.request("anvil_mine", 700)
    async with provider("pruned state", real=True) as (_, chain):
        await chain.check_readable()
        delays = [200]

        async def read(block):
            await chain.rpc.request("anvil_mine", delays.pop() if delays else 0)
            return await chain.balance(PAYEE, block)

        assert await chain.heads.read_confirmed(read) == 0
        assert chain.confirmations == FALLBACK_DEPTH


async def test_a_passing_error_does_not_give_finality_up(provider):
    async with provider(real=True) as (proxy, chain):
        await chain.heads.confirmed()
        proxy.refusals["eth_getBlockByNumber"] = "internal error"
        with pytest.raises(RpcError):
            await chain.heads.confirmed()
        assert chain.confirmations == "finalized"


async def test_a_receipt_that_lags_for_any_time_does_not_repeat_the_transaction(key, provider):
    async with provider() as (proxy, chain):
        proxy.receipt_lag_s = 3600
        paying = asyncio.create_task(pay(chain, key))
        await until(lambda: proxy.seen.count("eth_getTransactionReceipt") > 30)
        proxy.receipt_lag_s = 0
        await paying
        assert await chain.balance(PAYEE) == proxy.seen.count(SEND) == 1


async def test_a_nonce_that_runs_ahead_of_the_blocks_does_not_repeat_the_transaction(key, provider):
    async with provider() as (proxy, chain):
        request, head = chain.rpc.request, hex(await chain.heads.latest())

        async def still_mining(method, *params):
            if method == "eth_getTransactionCount":
                return await request(method, params[0], "latest")
            return head if method == "eth_blockNumber" else await request(method, *params)

        chain.rpc.request, proxy.receipt_lag_s = still_mining, 3600
        paying = asyncio.create_task(pay(chain, key))
        await until(lambda: proxy.seen.count("eth_getTransactionReceipt") > 10)
        proxy.receipt_lag_s = 0
        await paying
        assert proxy.seen.count(SEND) == 1


async def test_what_was_written_is_read_back_whichever_server_answers(world, key, provider):
    async with provider() as (proxy, chain):
        proxy.replica_lag_s = 3600
        await pay(chain, key)
        assert [await chain.balance(PAYEE) for _ in range(4)] == [1] * 4


async def test_an_estimate_from_the_past_does_not_fail_a_deployment(world, key, provider):
    async with provider() as (proxy, chain):
        proxy.estimate_lag_s = 3600
        deploying = asyncio.create_task(Meta.deploy(chain, key, world.committee))
        await until(lambda: proxy.seen.count("eth_estimateGas") > 3 or deploying.done())
        proxy.estimate_lag_s = 0
        assert (await (await deploying).view()).committee == world.committee


async def test_an_error_from_a_provider_that_passed_the_transaction_on_is_no_refusal(key, provider):
    async with provider() as (proxy, chain):
        proxy.refusals_after_acting[SEND], proxy.receipt_lag_s = "upstream timed out", 0.1
        await pay(chain, key)
        assert await chain.balance(PAYEE) == 1


@pytest.mark.parametrize("trouble", ["refusal", "outage"])
async def test_an_error_after_sending_is_told_at_once_and_ends_the_wait(
    key, provider, trouble, caplog, monkeypatch
):
    async with provider(confirmations=10**6) as (proxy, chain):
        paying = asyncio.create_task(pay(chain, key))
        await until(lambda: SEND in proxy.seen)
        proxy.refusals["eth_getTransactionReceipt"] = "monthly quota used up"
        proxy.down, cause = trouble == "outage", "quota|drops the connection"
        await until(lambda: "still following transaction 0x" in caplog.text)
        monkeypatch.setattr(transactions, f"{trouble.upper()}_PATIENCE_S", 0)
        with pytest.raises(Unconfirmed, match=f"transaction 0x.*({cause})"):
            await paying


async def test_errors_over_http_400_keep_their_meaning(world, provider):
    (stranger,) = await world.accounts(1)
    async with provider("errors over HTTP 400") as (_, chain):
        with pytest.raises(Reverted, match="not a member"):
            await Meta(chain, world.meta.address).change_view(stranger, 0, 1)
        with pytest.raises(RpcError, match="no method eth_sign"):
            await chain.rpc.request("eth_sign")


async def test_a_search_of_the_logs_starts_with_the_task_and_learns_the_range(world, provider):
    await world.chain.rpc.request("anvil_mine", 1240)
    await world.pass_time(5)
    task, _, trainers = await world.task(1)
    await world.play_round(task, trainers)
    await world.chain.rpc.request("anvil_mine", 50)
    async with provider("small log ranges") as (proxy, chain):
        seen = await Meta(chain, world.meta.address).task(task.address)
        for most in (12, 9):
            proxy.seen.clear()
            events = seen.contract.events("RoundSettled", since=seen.created_at)
            assert [fields[0] async for _, fields in events] == [1]
            assert proxy.seen.count("eth_getLogs") <= most


async def test_a_time_leads_to_the_first_block_that_has_it(world):
    chain = world.chain
    for blocks in (1, 3, 150, 20):
        await world.pass_time(10)
        await chain.rpc.request("anvil_mine", blocks)
    head = await chain.heads.latest()
    times = [int((await chain.block(number))["timestamp"], 16) for number in range(head + 1)]
    for time in (0, *set(times), times[-1] - 5):
        assert await chain.block_at(time) == next(n for n, t in enumerate(times) if t >= time)


async def test_the_margin_on_gas_stops_at_the_cap_of_a_transaction(world, key):
    # Expands the memory to 2.8 MB, which takes about 15.5 million gas.
    hungry = bytes.fromhex("5f622aa0005200")
    receipt = await Transaction(world.chain, key, None, hungry).send()
    assert receipt.gas_used * 9 // 8 > MAX_TRANSACTION_GAS > receipt.gas_used


async def test_cancelled_calls_leave_the_connection_usable(world):
    for turns in range(30):
        calls = [asyncio.create_task(world.meta.view()) for _ in range(4)]
        for _ in range(turns):
            await asyncio.sleep(0)
        for call in calls:
            call.cancel()
    assert (await world.meta.view()).committee == world.committee


async def test_the_proxy_in_the_environment_is_used_and_named(devnet, monkeypatch):
    devnet += "/"
    async with run_proxy(devnet) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//me:hunter2@"))
        for exempt, requests in (("127.0.0.1", []), ("", ["eth_chainId"])):
            monkeypatch.setenv("no_proxy", exempt)
            async with open_chain(ChainSettings(rpc=devnet)):
                assert proxy.seen == requests
    with pytest.raises(ChainUnavailable, match=r"through the proxy 127.*NO_PROXY"):
        async with open_chain(ChainSettings(rpc=devnet)):
            pass


def test_the_devnet_is_not_sought_through_a_proxy_on_another_host(monkeypatch):
    monkeypatch.setenv("http_proxy", "proxy.invalid:3128")
    monkeypatch.setenv("no_proxy", "")
    assert rpc_module._proxy_for("http://127.0.0.1:8545") is None
    assert rpc_module._proxy_for("http://chain.invalid") == "http://proxy.invalid:3128"


async def test_trouble_with_tls_is_named(devnet, tmp_path):
    async def answer(request):
        return web.json_response({"result": "0x1"})

    async with serve(answer, self_signed(tmp_path)) as port:
        urls = {f"https://127.0.0.1:{port}": "certificate is refused \\(self.signed"}
        for url, complaint in (urls | {devnet.replace("http", "https"): "only http"}).items():
            with pytest.raises(ChainUnavailable, match=complaint):
                async with open_chain(ChainSettings(rpc=url)):
                    pass


def self_signed(folder):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    start, end = datetime.datetime(2020, 1, 1), datetime.datetime(2120, 1, 1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, start, end)
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    (folder / "server.pem").write_bytes(
        builder.sign(key, hashes.SHA256()).public_bytes(pem)
        + key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    )
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(folder / "server.pem")
    return context
