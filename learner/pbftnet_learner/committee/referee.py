"""The committee's application: `pbftnet node --app pbftnet_learner:Referee`."""

from typing import Any

import msgspec

import pbftnet
from pbftnet_learner.committee.desk import Desk
from pbftnet_learner.committee.state import Docket, Proposal, read_request, to_value
from pbftnet_learner.committee.tasks import serve_tasks

# A proposer that is declined asks again, so this bounds no computation.
_VALIDATION_PATIENCE_S = 30.0


class Referee(pbftnet.Application):
    """Judges and settles the rounds of every task on the committee's chain."""

    def __init__(self) -> None:
        self.desk = Desk()

    async def run(self, node: pbftnet.Node) -> None:
        """This member's duties, until cancelled. The daemon runs them beside the node."""
        await serve_tasks(node, self.desk)

    def execute(self, request: Any, context: pbftnet.Context) -> bool:
        if context.member is None:
            raise pbftnet.Reject("only members take part in settling; trainers use the chain")
        parsed = read_request(request)
        if parsed is None:
            raise pbftnet.Reject("that is not one of the learning committee's requests")
        counted = self.desk.docket.apply(parsed, context.member, context.committee)
        self.desk.changed.notify()
        return counted

    def query(self, request: Any, context: pbftnet.Context) -> dict[str, Any]:
        """How far the last round of each task has come."""
        return {
            task: {
                "round": case.subject.round,
                "verdict": case.verdict,
                "model": case.model,
                "signed_by": sorted(case.signatures),
            }
            for task, case in self.desk.docket.cases.items()
        }

    def snapshot(self) -> Any:
        return to_value(self.desk.docket)

    def restore(self, state: Any) -> None:
        self.desk.docket = msgspec.convert(state, Docket)
        self.desk.changed.notify()

    def needs_validation(self, request: Any) -> bool:
        return isinstance(read_request(request), Proposal)

    async def validate(self, request: Any) -> bool:
        """A member works out each result once, unasked, so no request can make it compute."""
        proposal, desk = read_request(request), self.desk
        if not isinstance(proposal, Proposal):
            return False
        await desk.changed.until(lambda: desk.answer_to(proposal), _VALIDATION_PATIENCE_S)
        return desk.answer_to(proposal) == proposal.cid
