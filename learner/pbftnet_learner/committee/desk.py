"""What a member's replica and its duties share."""

from dataclasses import dataclass, field

from pbftnet_learner.committee.state import Docket, Proposal
from pbftnet_learner.watching import Signal


@dataclass
class Desk:
    docket: Docket = field(default_factory=Docket)
    findings: dict[str, Proposal] = field(default_factory=dict)
    """The last that this member has worked out for each task. They are not replicated."""
    changed: Signal = field(default_factory=Signal)

    def answer_to(self, proposal: Proposal) -> str | None:
        """The CID that `proposal` should name, once this member knows."""
        own = self.findings.get(proposal.subject.task)
        if own is not None and (own.subject, own.basis) == (proposal.subject, proposal.basis):
            return own.cid
        case = self.docket.case(proposal.subject)
        if case is not None and proposal.basis in (case.lists, case.verdict):
            return case.decision_on(proposal)
        return None
