"""The application's timer, which runs on the agreed time at the start of a batch."""

import math

from pbftnet.protocol.execution.application import Application, Context, overrides
from pbftnet.protocol.execution.runner import Runner
from pbftnet.protocol.execution.state import SystemState
from pbftnet.protocol.limits import Limits

_AGAIN_MS = 100
"""The pause before a tick that is still due after it has run."""


class Ticks:
    def __init__(self, app: Application, runner: Runner, limits: Limits) -> None:
        self._app = app
        self._runner = runner
        self._limits = limits
        self._is_used = overrides(app, "next_tick")

    def due_ms(self, now_ms: int) -> int | None:
        """When a batch must next be ordered, requests or none."""
        due_s = self._due_s()
        if due_s is None:
            return None
        return now_ms + _AGAIN_MS if due_s <= now_ms / 1000 else int(min(due_s * 1000, 2**60)) + 1

    def run(self, system: SystemState) -> None:
        previous = None
        for _ in range(self._limits.ticks_per_batch):
            due_s = self._due_s()
            if due_s is None or due_s > system.timestamp_ms / 1000 or due_s == previous:
                return
            previous, context = due_s, next(self._runner.contexts(system, "", None))
            system.index += 1
            self._runner.invoker.call(self._tick, None, context)

    def _tick(self, _: None, context: Context) -> None:
        self._app.tick(context)

    def _due_s(self) -> float | None:
        if not self._is_used:
            return None
        try:
            due_s = self._app.next_tick()
            return None if due_s is None or math.isnan(due_s) else float(due_s)
        except Exception as error:
            self._runner.invoker.failure(error)
            return None
