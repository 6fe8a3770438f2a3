"""What a member's replica shares with the work that runs beside it."""

from dataclasses import dataclass, field

from pbftnet_learner.committee.state import CommitteeState, Proposal
from pbftnet_learner.watching import Signal


@dataclass
class SharedState:
    replicated: CommitteeState = field(default_factory=CommitteeState)
    findings: dict[str, Proposal] = field(default_factory=dict)
    """The last that this member has worked out for each task. They are not replicated."""
    changed: Signal = field(default_factory=Signal)

    def answer_to(self, proposal: Proposal) -> str | None:
        """The CID that `proposal` should name, once this member knows."""
        own = self.findings.get(proposal.subject.task)
        if own is not None and (own.subject, own.basis) == (proposal.subject, proposal.basis):
            return own.cid
        record = self.replicated.record(proposal.subject)
        if record is not None and proposal.basis in (record.lists, record.verdict):
            return record.decision_on(proposal)
        return None
