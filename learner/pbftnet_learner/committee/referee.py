"""The committee's application: `pbftnet node --app pbftnet_learner:Referee`."""

from typing import Any

import msgspec

import pbftnet
from pbftnet_learner.committee.shared_state import SharedState
from pbftnet_learner.committee.state import CommitteeState, Proposal, read_request, to_value
from pbftnet_learner.committee.tasks import serve_tasks
from pbftnet_learner.watching import log

# A proposer that is declined asks again, so this bounds no computation.
_VALIDATION_PATIENCE_S = 30.0


class Referee(pbftnet.Application):
    """Judges and settles the rounds of every task on the committee's chain."""

    def __init__(self) -> None:
        self.shared = SharedState()

    async def run(self, node: pbftnet.Node) -> None:
        """This member's duties, until cancelled. The daemon runs them beside the node."""
        await serve_tasks(node, self.shared)

    def execute(self, request: Any, context: pbftnet.Context) -> bool:
        if context.member is None:
            raise pbftnet.Reject("only members take part in settling; trainers use the chain")
        parsed = read_request(request)
        if parsed is None:
            raise pbftnet.Reject("that is not one of the learning committee's requests")
        counted = self.shared.replicated.apply(parsed, context.member, context.committee)
        self.shared.changed.notify()
        return counted

    def query(self, request: Any, context: pbftnet.Context) -> dict[str, Any]:
        """How far the last round of each task has come."""
        return {
            task: {
                "round": record.subject.round,
                "verdict": record.verdict,
                "model": record.model,
                "signed_by": sorted(record.signatures),
            }
            for task, record in self.shared.replicated.rounds.items()
        }

    def snapshot(self) -> Any:
        state = to_value(self.shared.replicated)
        # A log from before there were key requests must give the snapshots that it certified.
        if not state["key_requests"]:
            del state["key_requests"]
        return state

    def restore(self, state: Any) -> None:
        self.shared.replicated = msgspec.convert(state, CommitteeState)
        self.shared.changed.notify()

    def needs_validation(self, request: Any) -> bool:
        return isinstance(read_request(request), Proposal)

    async def validate(self, request: Any) -> bool:
        """A member works out each result once, unasked, so no request can make it compute."""
        proposal, shared = read_request(request), self.shared
        if not isinstance(proposal, Proposal):
            return False
        await shared.changed.until(lambda: shared.answer_to(proposal), _VALIDATION_PATIENCE_S)
        answer = shared.answer_to(proposal)
        if answer not in (None, proposal.cid):
            log.warning(
                "round %d of task %s: a member proposes %r, and this one has %s. "
                "Check that all members run the same release.",
                proposal.subject.round,
                proposal.subject.task,
                proposal.cid,
                answer,
            )
        return answer == proposal.cid
