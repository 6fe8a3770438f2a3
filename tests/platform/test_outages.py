"""A chain or a store that fails while files are due blames no trainer."""

import asyncio

from pbftnet_chain import ModelStore, Phase, StoreError
from pbftnet_learner.committee.uploads import RoundUploads
from pbftnet_learner.trainer.participant import Participant
from tests.chain.providers import run_proxy
from tests.chain.services import until
from tests.platform.sites import reach

WINDOW_S = 2


async def test_the_time_to_publish_does_not_run_while_the_chain_is_down(
    idle_site, devnet, monkeypatch
):
    site, is_back, tries = idle_site, asyncio.Event(), []
    publish, take_in = Participant.publish, RoundUploads._take_in

    async def publish_once_back(participant, entry):
        await is_back.wait()
        await publish(participant, entry)

    async def take_in_as_it_fails(uploads, *arguments):
        """The chain fails just when every member has seen the round close, and no trainer has."""
        tries.append(uploads)
        proxy.down = len(set(tries)) == 4 and not is_back.is_set()
        await until(lambda: proxy.down or is_back.is_set())
        return await take_in(uploads, *arguments)

    monkeypatch.setattr(Participant, "publish", publish_once_back)
    monkeypatch.setattr(RoundUploads, "_take_in", take_in_as_it_fails)
    async with run_proxy(devnet) as proxy:
        await site.start_all(rpc=proxy.url)
        task = await site.publish(first_roster=1, publish_seconds=WINDOW_S)
        runs, _ = await site.start_training(task, allowed=1, count=1)
        await reach(task, 1, Phase.CLOSED)
        # A try takes at least a second, so the window has passed by the members' own clocks.
        await until(lambda: any(tries.count(each) > WINDOW_S + 1 for each in tries))
        is_back.set()
        proxy.down = False
        await site.check_settled_once(task, await asyncio.gather(*runs))


async def test_the_time_to_publish_starts_anew_after_the_store_has_failed(site, monkeypatch):
    get, publish, failures = ModelStore.get, Participant.publish, []

    async def failing_get(store, cid, **options):
        if cid not in site.stored():
            failures.append(store)
            raise StoreError("the store is down.")
        return await get(store, cid, **options)

    async def publish_once_back(participant, entry):
        # Members pause longer after each failure, so these outlast the window.
        await until(lambda: any(failures.count(each) > 4 for each in failures))
        await publish(participant, entry)

    monkeypatch.setattr(ModelStore, "get", failing_get)
    monkeypatch.setattr(Participant, "publish", publish_once_back)
    task = await site.publish(first_roster=1, publish_seconds=WINDOW_S)
    runs, _ = await site.start_training(task, allowed=1, count=1)
    await site.check_settled_once(task, await asyncio.gather(*runs))
