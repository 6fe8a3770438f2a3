"""The replicated state of learning rounds, and the requests with which members move it on.

The chain says which round is due. The docket only holds what members must agree on to settle it.
"""

import hashlib
from collections import Counter
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

import pbftnet
from pbftnet_chain import MAX_TRAINERS

MAX_TASKS = 1024
"""At least as many as the meta contract keeps open. The longest idle is forgotten first."""
MAX_REASON_LENGTH = 300
WITHHELD = "the file was not published in time"

_Name = Annotated[str, Meta(max_length=64)]
_Digest = Annotated[bytes, Meta(max_length=32)]
_Reason = Annotated[str, Meta(max_length=MAX_REASON_LENGTH)]


class Subject(Struct, frozen=True):
    """One closed round."""

    task: _Name
    round: Annotated[int, Meta(ge=0, lt=1 << 32)]
    inputs: _Digest
    """Covers the uploads with their bids and reputations, the base model and the last verdict."""


class Holdings(Struct, frozen=True, tag="holdings"):
    """A member holds every update of the round but those that it lists."""

    subject: Subject
    missing: Annotated[dict[_Name, _Reason], Meta(max_length=MAX_TRAINERS)] = {}
    void: _Reason | None = None
    """Why the member can judge no update at all."""


class VerdictProposal(Struct, frozen=True, tag="verdict"):
    subject: Subject
    basis: _Digest
    """The digest of what the members' lists came to."""
    cid: _Name


class ModelProposal(Struct, frozen=True, tag="model"):
    subject: Subject
    basis: _Name
    """The verdict's CID."""
    cid: _Name


class Signature(Struct, frozen=True, tag="signature"):
    subject: Subject
    signature: Annotated[bytes, Meta(max_length=65)]


Proposal = VerdictProposal | ModelProposal
Request = Holdings | Proposal | Signature


class Case(Struct):
    """A round for which a quorum's lists are in."""

    subject: Subject
    refused: dict[str, str]
    void: str | None
    lists: bytes
    """The digest of the two fields above."""
    verdict: str | None = None
    model: str | None = None
    signatures: dict[int, bytes] = {}

    def decision_on(self, proposal: Proposal) -> str | None:
        """The CID that has won the place for which `proposal` stands."""
        return self.verdict if isinstance(proposal, VerdictProposal) else self.model


class Docket(Struct):
    format: Literal[1] = 1
    holdings: dict[int, dict[str, Holdings]] = {}
    """By member and task, until they open a case."""
    cases: dict[str, Case] = {}
    """The last of each task. It outlasts its settlement, which a reorg may undo."""

    def case(self, subject: Subject) -> Case | None:
        case = self.cases.get(subject.task)
        return case if case is not None and case.subject == subject else None

    def apply(self, request: Request, member: int, committee: pbftnet.Committee) -> bool:
        """Whether it counted. What comes too late does not, and is no error."""
        case = self.case(request.subject)
        if case is None:
            return isinstance(request, Holdings) and self._list(request, member, committee)
        match request:
            case VerdictProposal() if case.verdict is None and request.basis == case.lists:
                case.verdict = request.cid
            case ModelProposal() if case.model is None and request.basis == case.verdict:
                case.model = request.cid
            case Signature() if case.model is not None:
                case.signatures = _of_members(case.signatures, committee)
                case.signatures[member] = request.signature
            case _:
                return False
        return True

    def _list(self, holdings: Holdings, member: int, committee: pbftnet.Committee) -> bool:
        subject = holdings.subject
        self.holdings = _of_members(self.holdings, committee)
        _put_last(self.holdings.setdefault(member, {}), subject.task, holdings)
        alike = {
            id: other
            for id, tasks in self.holdings.items()
            if (other := tasks.get(subject.task))
            and (other.subject, other.void) == (subject, holdings.void)
        }
        if len(alike) >= committee.quorum:
            refused = _refusals(list(alike.values()), committee.f)
            lists = digest_of(refused, holdings.void)
            _put_last(self.cases, subject.task, Case(subject, refused, holdings.void, lists))
            for id in alike:
                del self.holdings[id][subject.task]
        return True


def digest_of(*values: object) -> bytes:
    return hashlib.sha256(msgspec.msgpack.encode(values)).digest()


def to_value(struct: Struct) -> Any:
    return msgspec.to_builtins(struct, builtin_types=[bytes])


def read_request(value: object) -> Request | None:
    try:
        request: Request = msgspec.convert(value, Request, builtin_types=[bytes])
    except msgspec.ValidationError:
        return None
    return request


def _refusals(lists: list[Holdings], f: int) -> dict[str, str]:
    """An update takes part if f+1 hold it. A reason needs f+1 too, so that it is an honest one."""
    refused = {}
    for trainer in sorted({trainer for each in lists for trainer in each.missing}):
        reasons = Counter(each.missing[trainer] for each in lists if trainer in each.missing)
        if len(lists) - reasons.total() <= f:
            backed = (reason for reason, count in reasons.items() if count > f)
            refused[trainer] = min(backed, default=WITHHELD)
    return refused


def _of_members[Value](table: dict[int, Value], committee: pbftnet.Committee) -> dict[int, Value]:
    return {id: value for id, value in table.items() if id in committee.by_id}


def _put_last[Value](table: dict[str, Value], task: str, value: Value) -> None:
    table.pop(task, None)
    table[task] = value
    if len(table) > MAX_TASKS:
        del table[next(iter(table))]
