"""How every program here stops: SIGTERM does what Ctrl-C does."""

import os
import signal
import threading
from collections.abc import Coroutine
from contextlib import suppress
from functools import cache
from typing import Any
lazy import asyncio


def interrupt_on_termination() -> None:
    """Make SIGTERM raise KeyboardInterrupt, so that clean-up runs. Call it as a program starts."""
    if threading.current_thread() is threading.main_thread():
        # A background job starts with Ctrl-C ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
        _reset_in_forks()


async def until_signalled(work: Coroutine[Any, Any, None]) -> None:
    """Run a service until SIGTERM or Ctrl-C cancels it, and return once it has cleaned up."""
    loop, task = asyncio.get_running_loop(), asyncio.create_task(work)
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, lambda: task.cancelling() or task.cancel())
    _reset_in_forks()
    with suppress(asyncio.CancelledError):
        await task


@cache
def _reset_in_forks() -> None:
    """Or a forked worker would outlive SIGTERM, and pass it on to its parent's loop."""

    def reset() -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

    os.register_at_fork(after_in_child=reset)
