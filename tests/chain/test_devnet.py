import subprocess
import sys
import time

import aiohttp
import pytest
from eth_account import Account
from web3 import AsyncHTTPProvider, AsyncWeb3
from web3.exceptions import ContractLogicError

from pbftnet import ConfigError
from pbftnet_chain import Role
from pbftnet_chain.contracts.__main__ import CODE_FORMATS, FOLDER, compile_contract
from pbftnet_chain.devnet import run_devnet
from pbftnet_chain.evm.contract import artefact
from tests.chain.services import until
from tests.chain.world import open_world


@pytest.mark.parametrize("name", CODE_FORMATS)
def test_the_shipped_contracts_match_their_source(name):
    compiled = compile_contract(FOLDER / f"{name}.vy", CODE_FORMATS[name])
    assert compiled == {"abi": artefact(name).abi, "code": "0x" + artefact(name).code.hex()}


async def test_a_stock_web3_client_uses_the_contracts(world, rpc):
    task, _, _ = await world.task(0)
    trainer = Account.create()
    await world.chain.fund(trainer.address)
    web3 = AsyncWeb3(AsyncHTTPProvider(rpc))
    contract = web3.eth.contract(task.address, abi=artefact("Task").abi)
    join = contract.functions.join(bytes(range(32)))
    try:
        fields = {"from": trainer.address, "nonce": 0}
        with pytest.raises(ContractLogicError, match="not an admitted trainer"):
            await join.build_transaction(fields)
        await world.meta.admit(world.quorum, Role.TRAINER, [trainer.address])
        signed = trainer.sign_transaction(await join.build_transaction(fields))
        await web3.eth.wait_for_transaction_receipt(
            await web3.eth.send_raw_transaction(signed.raw_transaction)
        )
        (joined,) = await contract.events.Joined.get_logs(from_block=0)
        assert joined.args.trainer == trainer.address
    finally:
        await web3.provider.disconnect()


async def test_the_devnets_clock_neither_runs_ahead_nor_stands_still(devnet):
    async with open_world(devnet) as world:
        await world.accounts(30)

        async def chain_time():
            return int((await world.chain.block("latest"))["timestamp"], 16)

        async def has_moved():
            return await chain_time() > before

        before = await chain_time()
        assert before <= time.time()
        await until(has_moved)


async def test_the_devnet_answers_bad_requests_with_errors(devnet):
    bodies = {
        b"{": -32700,
        b"[]": -32600,
        b'{"id": 1, "method": "eth_sign"}': -32601,
        b'{"id": 1, "method": "eth_sendRawTransaction", "params": ["0x02ff"]}': -32000,
        b'{"id": 1, "method": "eth_call", "params": [{}, "0xffffff"]}': -32000,
    }
    async with aiohttp.ClientSession() as session:
        for body, code in bodies.items():
            async with session.post(devnet, data=body) as response:
                assert (await response.json())["error"]["code"] == code
    with pytest.raises(ConfigError, match="running already"):
        async with run_devnet(int(devnet.rpartition(":")[2])):
            pass


def test_importing_the_package_leaves_the_recursion_limit_and_torch_alone():
    code = "import sys, pbftnet_chain; print(sys.getrecursionlimit(), 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1000 False\n"
