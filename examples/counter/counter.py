"""A replicated counter.

In one process:     python counter.py
As four daemons:    pbftnet init --app counter:Counter && pbftnet up
                    python add.py 5        (in another terminal)
"""

import asyncio

import pbftnet


class Counter(pbftnet.Application):
    total = 0

    def execute(self, request, context):  # deterministic
        self.total += request
        return self.total

    def query(self, request, context):  # optional, read-only
        return self.total

    def snapshot(self):  # a value; a large state may yield chunks instead
        return self.total

    def restore(self, state):
        self.total = state


async def main():
    async with pbftnet.LocalCluster(Counter, nodes=4) as cluster:
        print(await cluster.client.submit(5))
        await cluster.stop(0)  # The primary. The others go on.
        await asyncio.gather(*(cluster.client.submit(1) for _ in range(10_000)))
        print(await cluster.client.query(None))


if __name__ == "__main__":
    asyncio.run(main())
