"""Keeping a node's sockets and locks out of forked workers, which may outlive it."""

import os
from contextlib import suppress

_private: dict[int, os.stat_result] = {}


def keep_from_forks(descriptor: int) -> None:
    """In a process forked from now on, the descriptor leads nowhere."""
    _private[descriptor] = os.fstat(descriptor)


def _disown() -> None:
    for descriptor, identity in _private.items():
        # It may have been closed, and its number given to something else.
        with suppress(OSError):
            if os.path.samestat(os.fstat(descriptor), identity):
                # Not simply closed, since the object that owns it will close that number later.
                os.close(descriptor)
                nowhere = os.open(os.devnull, os.O_RDWR)
                if nowhere != descriptor:
                    os.dup2(nowhere, descriptor, inheritable=False)
                    os.close(nowhere)
    _private.clear()


os.register_at_fork(after_in_child=_disown)
