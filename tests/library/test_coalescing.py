"""Grouping the calls of threads and connections."""

import asyncio

from pbftnet.client.coalescing import Coalescer


def start(coalescer, started, name, reply):
    async def call():
        started.append(name)
        await reply.wait()

    return asyncio.create_task(coalescer.run(call), eager_start=True)


async def test_a_lone_caller_is_never_held():
    coalescer, started, reply = Coalescer(), [], asyncio.Event()
    reply.set()
    assert all(start(coalescer, started, number, reply).done() for number in range(3))
    assert started == [0, 1, 2]


async def test_a_slow_call_holds_the_next_only_briefly_and_a_cancelled_one_never_starts():
    coalescer, started, never, ready = Coalescer(), [], asyncio.Event(), asyncio.Event()
    ready.set()
    slow = start(coalescer, started, "slow", never)
    cancelled, *others = (start(coalescer, started, name, ready) for name in "abc")
    cancelled.cancel()
    assert started == ["slow"]
    await asyncio.gather(*others)
    assert started == ["slow", "b", "c"]
    slow.cancel()
