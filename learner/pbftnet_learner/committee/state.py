"""The replicated state of learning rounds, and the requests with which members move it on.

The chain says which round is due. This state only holds what members must agree on to settle it.
"""

import hashlib
from collections import Counter
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field

import pbftnet
from pbftnet_chain import MAX_TRAINERS
from pbftnet_chain.sealing import WRAP_BYTES
from pbftnet_learner.verdict_file import WITHHELD

MAX_TASKS = 1024
"""At least as many as the meta contract keeps open. The longest idle is forgotten first."""
MAX_REASON_LENGTH = 300
MAX_WANTED_KEYS = MAX_TRAINERS + 3
"""A round's updates, its reference, its memory and its model."""

_Name = Annotated[str, Meta(max_length=64)]
_Digest = Annotated[bytes, Meta(max_length=32)]
_Wrap = Annotated[bytes, Meta(max_length=WRAP_BYTES)]
_Reason = Annotated[str, Meta(max_length=MAX_REASON_LENGTH)]


class Subject(Struct, frozen=True):
    """One closed round."""

    task: _Name
    round: Annotated[int, Meta(ge=0, lt=1 << 32)]
    inputs: _Digest
    """Covers the uploads with their bids and reputations, the base model and the last verdict."""


class Holdings(Struct, frozen=True, tag="holdings"):
    """A member holds every update of the round, and its reference, but those that it lists."""

    subject: Subject
    missing: Annotated[dict[_Name, _Reason], Meta(max_length=MAX_TRAINERS + 1)] = {}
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


class KeyRequest(Struct, frozen=True, tag="key-request"):
    """The keys of one task that a member lacks. It replaces that member's earlier request."""

    task: _Name
    commitments: Annotated[list[_Digest], Meta(max_length=MAX_WANTED_KEYS)]


class KeyGrant(Struct, frozen=True, tag="key-grant"):
    """Wraps of requested keys, by commitment. Only the recipient can tell if they are sound."""

    task: _Name
    recipient: Annotated[int, Meta(ge=0)]
    wraps: Annotated[dict[_Digest, _Wrap], Meta(max_length=MAX_WANTED_KEYS)]


Proposal = VerdictProposal | ModelProposal
Request = Holdings | Proposal | Signature | KeyRequest | KeyGrant
WantedKeys = dict[bytes, dict[int, bytes]]
"""For each commitment, the wraps granted so far, by the member who gave them."""


class RoundRecord(Struct):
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


class CommitteeState(Struct):
    format: Literal[1] = 1
    holdings: dict[int, dict[str, Holdings]] = {}
    """By member and task, until they open a record."""
    rounds: dict[str, RoundRecord] = field(default_factory=dict, name="cases")
    """The last of each task. It outlasts its settlement, which a reorg may undo."""
    key_requests: dict[int, dict[str, WantedKeys]] = {}
    """By member and task."""

    def record(self, subject: Subject) -> RoundRecord | None:
        record = self.rounds.get(subject.task)
        return record if record is not None and record.subject == subject else None

    def apply(self, request: Request, member: int, committee: pbftnet.Committee) -> bool:
        """Whether it counted. What comes too late does not, and is no error."""
        if isinstance(request, KeyRequest):
            return self._request_keys(request, member, committee)
        if isinstance(request, KeyGrant):
            return self._grant_keys(request, member, committee)
        record = self.record(request.subject)
        if record is None:
            return isinstance(request, Holdings) and self._list(request, member, committee)
        match request:
            case VerdictProposal() if record.verdict is None and request.basis == record.lists:
                record.verdict = request.cid
            case ModelProposal() if record.model is None and request.basis == record.verdict:
                record.model = request.cid
            case Signature() if record.model is not None:
                record.signatures = _of_members(record.signatures, committee)
                record.signatures[member] = request.signature
            case _:
                return False
        return True

    def wanted_keys(self, member: int, task: str) -> WantedKeys:
        return self.key_requests.get(member, {}).get(task, {})

    def _request_keys(self, request: KeyRequest, member: int, committee: pbftnet.Committee) -> bool:
        earlier = self.wanted_keys(member, request.task)
        wanted = {commitment: earlier.get(commitment, {}) for commitment in request.commitments}
        self.key_requests = _of_members(self.key_requests, committee)
        tasks = self.key_requests.setdefault(member, {})
        tasks.pop(request.task, None)
        if wanted:
            _put_last(tasks, request.task, wanted)
        return True

    def _grant_keys(self, grant: KeyGrant, member: int, committee: pbftnet.Committee) -> bool:
        wanted = self.wanted_keys(grant.recipient, grant.task)
        granted = [commitment for commitment in grant.wraps if commitment in wanted]
        for commitment in granted:
            wanted[commitment] = _of_members(wanted[commitment], committee)
            wanted[commitment][member] = grant.wraps[commitment]
        return bool(granted)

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
            _put_last(
                self.rounds, subject.task, RoundRecord(subject, refused, holdings.void, lists)
            )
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
