"""Load as the README's example makes it: `asyncio.gather` over many calls, again and again."""

import asyncio
from contextlib import AbstractAsyncContextManager
from itertools import islice
from time import perf_counter

import pbftnet
from pbftnet_bench.harness.load.loops import Caller, Load
from pbftnet_bench.harness.load.recorder import Recorder


class BurstLoad(Load):
    """Each call's latency is that of its whole burst. The garbage collector runs as usual."""

    def closed_loop(self, inflight: int) -> AbstractAsyncContextManager[Recorder]:
        return self._running(
            lambda recorder, _: (self._gather(each, inflight, recorder) for each in self._clients),
            tunes_collector=False,
        )

    async def _gather(self, client: Caller, count: int, recorder: Recorder) -> None:
        submit, query, timeout = client.submit, client.query, self._timeout
        while self._is_running:
            entries, started = list(islice(self._entries, count)), perf_counter()
            outcomes = await asyncio.gather(
                *((query if is_query else submit)(each, timeout) for is_query, each in entries),
                return_exceptions=True,
            )
            now, answered = perf_counter(), count
            for entry, outcome in zip(entries, outcomes, strict=True):
                if not isinstance(outcome, BaseException):
                    continue
                if isinstance(outcome, pbftnet.ApplicationError):
                    self.rejected += 1
                elif isinstance(outcome, pbftnet.OutcomeUnknown):
                    self._give_up(entry, recorder, now - started)
                    answered -= 1
                else:
                    raise outcome
            recorder.times += [now] * answered
            recorder.latencies += [now - started] * answered
