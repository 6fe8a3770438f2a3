"""Measures each call's gas on anvil. `python -m tests.chain.gas` prints the table in the docs."""

import asyncio
import tempfile
from pathlib import Path

from pbftnet_chain import Award, Role, cid_of
from pbftnet_chain.contracts.eip712 import handover_digest, view_digest
from tests.chain.services import run_anvil
from tests.chain.world import make_members, open_world

# Few zero bytes in amounts, and negative scores, make the dearest calldata.
BID = 123_456_789_123_456_789
SCORE = -123_456_789


async def measure(url):
    gas = {}
    async with open_world(url) as world:
        chain, meta = world.chain, world.meta

        async def record(name, call=None, blocks_back=0):
            result = call and await call
            number = await chain.heads.confirmed() - blocks_back
            gas[name] = int((await chain.block(hex(number)))["gasUsed"], 16)
            return result

        async def settle(name, task, trainers):
            await record(name, world.settle(task, [Award(t.address, SCORE, BID) for t in trainers]))

        await record("Deploying the task blueprint", blocks_back=1)
        await record("Deploying the meta contract")
        for key, name in zip(
            world.quorum, ["first vote", "later vote", "deciding vote"], strict=True
        ):
            await record(f"`changeView`, {name}", meta.change_view(key, 0, 1))
        votes = [key.sign(view_digest(chain.id, meta.address, 0, 2)) for key in world.quorum[1:]]
        await record(
            "`changeView`, a quorum at once", meta.change_view(world.quorum[0], 0, 2, votes)
        )
        (publisher,) = await record(
            "`voteAdmissions`, 1 account", world.accounts(1, Role.PUBLISHER)
        )
        trainers = await record("`voteAdmissions`, 20 accounts", world.accounts(20, Role.TRAINER))

        terms = {"rounds": 9, "budget": 256 * BID, "bid_cap": BID, "first_roster": 20}
        task, _, _ = await record("`addTaskAddress`", world.task([], publisher, **terms))
        await task.join(trainers[0])
        for trainer in reversed(trainers[1:]):
            await record("`join`", task.join(trainer))
        for round in ("first round", "later round"):
            await world.upload(task, trainers[1:], BID)
            await record(
                f"`uploadLocalModel`, {round}",
                task.upload(trainers[0], (await task.status()).round, cid_of(round.encode()), BID),
            )
            await settle(f"`settleRound`, 20 trainers, {round}", task, trainers)
        await record("`leave`", task.leave(trainers[0]))
        (newcomer,) = await world.accounts(1, Role.TRAINER)
        await task.join(newcomer)
        for present in (trainers[4:], [newcomer, *trainers[4:]]):
            await world.upload(task, present, BID)
            await world.pass_time(3600)
            await settle("`settleRound`, 17 trainers, as 3 absent ones drop off", task, present)
        await world.pass_time(3600)
        await record("`settleRound`, no uploads", world.settle(task))

        fresh = await world.accounts(20, Role.TRAINER)
        for trainer in fresh:
            await task.join(trainer)
        await world.pass_time(3600)
        await world.settle(task)
        await world.upload(task, fresh, BID)
        await settle("`settleRound`, 20 newcomers, after an empty round", task, fresh)
        await record("`claim`", task.claim(trainers[0]))
        await record("`stop`", task.stop(publisher))
        await world.pass_time(3600)
        await world.settle(task)
        await record("`refund`", task.refund(publisher))
        await record("`finishTask`, 41 trainers", meta.finish_task(publisher, task.address))

        members = (*world.committee.members[1:], *make_members([publisher], first_id=4))
        consents = [
            k.sign(handover_digest(chain.id, meta.address, 1, members)) for k in world.quorum
        ]
        await record("`handOver`", meta.hand_over(publisher, 1, members, consents))
    return gas


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, run_anvil(Path(folder)) as url:
        for name, used in asyncio.run(measure(url)).items():
            print(f"| {name} | {round(used, -2):,} |")
