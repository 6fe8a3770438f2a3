"""The contracts of release 0.1.0, deployed and used as that release did."""

import json
from pathlib import Path

import eth_abi
from eth_utils import filter_abi_by_type, get_abi_input_types

from pbftnet import update_config
from pbftnet_chain import (
    ONE,
    Meta,
    cid_of,
    local_member_keys,
)
from pbftnet_chain.contracts.eip712 import (
    NO_CID,
    _hash,
    _typed_digest,
    member_fields,
)
from pbftnet_chain.evm.contract import Contract
from pbftnet_chain.evm.transactions import Transaction
from pbftnet_chain.stores.cid import split_cid
from tests.chain.world import World

STORED = Path(__file__).parents[1] / "stored" / "contracts"
INITIAL, TRAINED = cid_of(b"initial"), cid_of(b"trained")
FIRST_SETTLEMENT = (
    "Settlement(uint256 epoch,uint256 round,bytes32 uploads,bytes32 previousModel,bytes32 model,"
    "bytes32 verdict,bytes32 awards)"
)


class FirstWorld(World):
    """Does what release 0.1.0 did, on the contracts that it shipped."""

    @classmethod
    async def deploy(cls, chain, config):
        keys = local_member_keys(config)
        for key in keys:
            await chain.fund(key.address)

        async def create(name, *arguments):
            compiled = json.loads((STORED / f"{name}.json").read_text())
            types = get_abi_input_types(*filter_abi_by_type("constructor", compiled["abi"]))
            code = bytes.fromhex(compiled["code"][2:])
            code += eth_abi.encode(types, arguments) if arguments else b""
            return (await Transaction(chain, keys[0], None, code).send()).created

        committee, rules = config.committee, (7 * 86400, 1, 2)
        members = member_fields(committee.members)
        address = await create("Meta", committee.id, 0, members, await create("Task"), *rules)
        update_config(config.path, chain={"meta": address, "chain_id": chain.id, "first_block": 2})
        return cls(Meta(chain, address), committee, keys)

    async def task(self, publisher, trainers, scores, rounds=1):
        """Its first round is settled, and pays each trainer 100 wei."""
        meta = Contract(self.chain, "first/Meta", self.meta.address)
        numbers = (rounds, 1000, 500, len(trainers), 3600, 1800, 0, -ONE, ONE // 2)
        fields = (*numbers, split_cid(INITIAL), b"robust", b'{"lr":0.5}')
        call = ("addTaskAddress", fields, bytes(32))
        receipt = await meta.send(publisher, *call, value=rounds * 1000)
        task = await self.meta.task(meta.event_in(receipt, "TaskAdded")[0])
        for call in [("join",), ("uploadLocalModel", 1, split_cid(INITIAL), 100)]:
            for trainer in trainers:
                await task.contract.send(trainer, *call)

        awards = [(t.address, int(s * ONE), 100) for t, s in zip(trainers, scores, strict=True)]
        chained = bytes(32)
        for award in awards:
            chained = _hash("(bytes32,address,int256,uint256)", (chained, *award))
        cids = (split_cid(INITIAL), split_cid(TRAINED), NO_CID)
        signed = (
            (await task.status()).uploads_digest,
            *(_hash("(uint8,bytes32)", c) for c in cids),
        )
        digest = _typed_digest(
            self.chain.id, task.address, FIRST_SETTLEMENT, 0, 1, *signed, chained
        )
        signatures = b"".join(key.sign(digest) for key in self.quorum)
        await task.contract.send(publisher, "settleRound", 0, 1, *cids[1:], awards, signatures)
        return task
