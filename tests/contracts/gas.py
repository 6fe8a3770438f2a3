"""Each call's gas on anvil. `python -m tests.contracts.gas` prints the table in the docs."""

import asyncio
import tempfile
from pathlib import Path

from pbftnet_chain import Award, Role, cid_of
from pbftnet_chain.contracts.eip712 import handover_digest, view_digest
from tests.chain.services import run_anvil
from tests.chain.world import make_members, open_world

# Few zero bytes make the dearest calldata, and gains the dearest `finishTask`.
BID = 123_456_789_123_456_789
SCORE = 123_456_789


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
        await record("`enrol`", task.enrol(trainers[0]))
        await record("`join`, after `enrol`", task.join(trainers[0]))
        for trainer in reversed(trainers[1:]):
            await record("`join`", task.join(trainer))
        for count, name in [(19, "a member's first"), (20, "later")]:
            call = task.post_keys(world.members[0], cid_of(name.encode()), count)
            await record(f"`postKeys`, {name}", call)
        await record("`expectReference`", task.expect_reference(publisher))
        for round, name in enumerate(["first round", "later round"], 1):
            cid = cid_of(name.encode())
            call = task.upload_reference(
                publisher, round, cid, {"accuracy": 0.8123, "loss": 0.4321}
            )
            await record(f"`uploadReference`, {name}", call)
            await world.upload(task, trainers[1:], BID)
            await record(f"`uploadLocalModel`, {name}", task.upload(trainers[0], round, cid, BID))
            await settle(f"`settleRound`, 20 trainers, {name}", task, trainers)
        await record("`leave`", task.leave(trainers[0]))
        for _ in range(2):
            await world.upload(task, trainers[3:], BID)
            await world.pass_time(3600)
            await settle(
                "`settleRound`, 17 trainers, as 2 absent ones drop off", task, trainers[3:]
            )
        await record("`claim`", task.claim(trainers[0]))
        await record("`stop`", task.stop(publisher))
        await world.pass_time(3600)
        await record("`finishTask`, 20 trainers", meta.finish_task(world.members[0], task.address))
        await record("`refund`", task.refund(publisher))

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
