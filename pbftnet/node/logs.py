"""What a node says through `logging` about what its replica does."""

import logging
import re
import time

from pbftnet.protocol.events import EpochStarted, Milestone, Restored, ViewEntered

log = logging.getLogger("pbftnet.node")


class NodeLog:
    def __init__(self, id: int) -> None:
        self._id = id
        self._quiet_until = 0.0
        self._problems: set[str] = set()

    def milestone(self, milestone: Milestone, role: str) -> None:
        if isinstance(milestone, ViewEntered):
            log.info(
                "node %d entered view %d, led by node %d, because %s",
                *(self._id, milestone.view, milestone.primary.id, milestone.reason),
            )
        elif isinstance(milestone, EpochStarted):
            committee = milestone.committee
            members = ", ".join(map(str, committee.by_id))
            log.info("node %d entered epoch %d, of members %s", self._id, committee.epoch, members)
            if role == "retired":
                log.warning("node %d is no longer a member, and can be stopped", self._id)
        elif isinstance(milestone, Restored):
            log.info("node %d took the committee's snapshot at %d", self._id, milestone.sequence)
        else:
            log.error(
                "node %d has proof that node %d signed conflicting votes in view %d at sequence %d",
                *(self._id, milestone.member, milestone.view, milestone.sequence),
            )

    def problems(self, problems: tuple[str, ...]) -> None:
        """Each once, although its figures change while it lasts."""
        kinds = {re.sub("[0-9]+", "", each): each for each in problems}
        for kind, problem in kinds.items():
            if kind not in self._problems:
                log.warning("node %d: %s", self._id, problem)
        if self._problems and not kinds:
            log.info("node %d is well again", self._id)
        self._problems = set(kinds)

    def exception(self, error: Exception) -> None:
        """At most one traceback a second, since any client can cause them."""
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + 1
            log.error("the application raised on node %d", self._id, exc_info=error)
