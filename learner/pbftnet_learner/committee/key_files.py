"""Handing the key to a task's models to the trainers who have enrolled.

Only a wrap's reader can check it. So f+1 members each post a file of wraps, and one is honest.
"""

import asyncio

from pbftnet_chain.sealing import FileKey
from pbftnet_learner.committee.context import TaskContext
from pbftnet_learner.formats.sealed import encode_key_file

# A reorg may drop a posting, and its member may be replaced.
_RECHECK_POLLS = 100


class KeyFilePoster:
    def __init__(self, context: TaskContext) -> None:
        self._context = context
        self._member = context.member
        self._task = context.watch.task
        self._written: tuple[list[bytes], str] = ([], "")

    async def run(self) -> None:
        """Until cancelled."""
        context, watch = self._context, self._context.watch
        await self._member.shared.changed.until(lambda: context.keyring.model_key)
        while True:
            count, key = watch.status.reader_count, context.keyring.model_key
            if count and key and self._member.is_seated and await self._is_needed(count):
                together = self._member.node.committee.f + 1
                await self._member.wait_for_turn(self._member.sending_turn_s, together=together)
                if await self._is_needed(count):
                    await self._post(key)
            await watch.changed.until(
                lambda: watch.status.reader_count != count,  # noqa: B023
                _RECHECK_POLLS * watch.poll_seconds,
            )

    async def _is_needed(self, count: int) -> bool:
        committee = self._member.node.committee
        seated = {member.account.lower() for member in committee.members}
        files = await self._task.key_files(confirmed=False)
        posters = {file.member.lower() for file in files if file.count >= count} & seated
        return len(posters) <= committee.f and self._member.key.address.lower() not in posters

    async def _post(self, key: FileKey) -> None:
        readers = [reader.sealing_key for reader in await self._task.readers()]
        # Wraps are random, so a new file at each failed try would fill the store.
        if self._written[0] != readers:
            data = await asyncio.to_thread(encode_key_file, key, readers)
            self._written = readers, await self._context.pins.keep_for_task(data)
        await self._task.post_keys(self._member.key, self._written[1], len(readers), confirm=False)
