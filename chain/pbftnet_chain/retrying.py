"""Waiting out a chain or a store that comes and goes."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from pbftnet import PbftnetError

_FIRST_PAUSE_S = 0.5
_LONGEST_PAUSE_S = 5.0


async def retry_forever[Result](
    action: Callable[[], Awaitable[Result]],
    doing: str,
    passing: tuple[type[Exception], ...] = (Exception,),
    *,
    log: logging.Logger,
) -> Result:
    """Repeat `action` while it raises one of `passing`. Each new error is logged once."""
    logged, pause = None, _FIRST_PAUSE_S
    while True:
        try:
            result = await action()
        except passing as raised:
            error = raised
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            if str(error) != logged:
                unexpected = not isinstance(error, PbftnetError)
                log.warning("%s must wait: %s", doing, error, exc_info=unexpected)
            logged = str(error)
        else:
            if logged is not None:
                log.info("%s goes on", doing)
            return result
        await asyncio.sleep(pause)
        pause = min(1.5 * pause, _LONGEST_PAUSE_S)
