"""An application for daemons whose primary dies by SIGKILL at another step in each round."""

import asyncio
import os
import signal

import pbftnet
from pbftnet_chain import Task
from pbftnet_learner import Referee

STEPS = ["holdings", "verdict", "endorsing", "model", "signature", "sending", "sent"]
STANDSTILL = len(STEPS) + 1
"""In this round all wait between the verdict and the model, for the test to kill them."""


def tombstone(config, round):
    return config.folder / f"died-in-round-{round}"


class Fragile(Referee):
    async def run(self, node):
        self.node = node
        submit, settle = pbftnet.Client.submit, Task.settle

        async def fragile_submit(client, request, **options):
            if "subject" in request:
                await self.reach(request["type"], request["subject"]["round"])
            return await submit(client, request, **options)

        async def fragile_settle(task, key, settlement, signatures, **options):
            await self.reach("sending", settlement.round)
            if self.is_due("sent", settlement.round):
                await self.wait_unless_primary("sent", settlement.round)

            async def send():
                await settle(task, key, settlement, signatures, **options)
                if self.is_due("sent", settlement.round):
                    self.die(settlement.round)

            await asyncio.shield(send())

        pbftnet.Client.submit, Task.settle = fragile_submit, fragile_settle
        await super().run(node)

    async def validate(self, request):
        await self.reach("endorsing", request["subject"]["round"])
        return await super().validate(request)

    def is_due(self, step, round):
        planned = [*STEPS, "model"][round - 1]
        return step == planned and not tombstone(self.node.config, round).exists()

    async def wait_unless_primary(self, step, round):
        """So that the round cannot pass this step without the primary."""
        node = self.node
        while self.is_due(step, round) and (round == STANDSTILL or node.primary.id != node.id):
            await asyncio.sleep(0.01)

    async def reach(self, step, round):
        await self.wait_unless_primary(step, round)
        if self.is_due(step, round):
            self.die(round)

    def die(self, round):
        pbftnet.write_atomically(
            tombstone(self.node.config, round),
            str(self.node.id).encode(),
            mode=0o600,
            replace=False,
        )
        os.kill(os.getpid(), signal.SIGKILL)
