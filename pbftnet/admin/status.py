"""How a committee is doing, put together from what each member says of itself."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from pbftnet.client.client import Client
from pbftnet.keys import verify
from pbftnet.protocol.wire.certificates import statement
from pbftnet.protocol.wire.committee import Committee, Member
from pbftnet.protocol.wire.messages import EquivocationProof, Report

_WORKING = ("primary", "backup")


@dataclass(frozen=True)
class CommitteeStatus:
    """A faulty member may say anything of itself, so each conclusion rests on more than one."""

    committee: Committee
    reports: dict[int, Report]
    """Of the members that answered."""
    causes: dict[int, str] = field(default_factory=dict)
    """Why each of the others did not."""

    @property
    def executed(self) -> int:
        """The highest sequence number that f + 1 members, or else all who answered, claim."""
        heights = sorted((report.executed for report in self.reports.values()), reverse=True)
        return min(heights[: self.committee.f + 1], default=0)

    def lag(self, id: int) -> int:
        return max(0, self.executed - self.reports[id].executed)

    @property
    def voters(self) -> dict[int, Report]:
        return {
            id: report
            for id, report in self.reports.items()
            if report.role in (*_WORKING, "changing view")
        }

    @property
    def view(self) -> int | None:
        """The view that most members work in."""
        return next((view for view, _ in self._working_views().most_common(1)), None)

    @property
    def obstacle(self) -> str | None:
        """Why there is no quorum; None if there is one."""
        size, quorum, voters = len(self.committee.members), self.committee.quorum, self.voters
        if len(self.reports) < quorum:
            return f"{len(self.reports)} of {size} members answer, and {quorum} are needed"
        if len(voters) < quorum:
            return f"{len(voters)} of the members that answer can vote, and {quorum} are needed"
        if (able := sum(each.is_serving for each in voters.values())) < quorum:
            return f"{able} of the members that can vote serve clients, and {quorum} are needed"
        linked = sum(len(voters.keys() & each.connected) + 1 >= quorum for each in voters.values())
        if linked < quorum:
            return "the members answer, but too few of them reach each other"
        if max(self._working_views().values(), default=0) < quorum:
            return "the members are changing view or epoch"
        return None

    @property
    def is_beyond_repair(self) -> bool:
        """Whether so many members have lost their data that the rest can never replace them."""
        lost = sum(report.role == "follower" for report in self.reports.values())
        return len(self.committee.members) - lost < self.committee.quorum

    @property
    def clients(self) -> dict[str, bytes] | None:
        """The latest admitted keys on which f + 1 members agree, if any."""
        latest_first = sorted(self.reports.values(), key=lambda report: -report.executed)
        tables = [each.clients for each in latest_first if each.executed >= self.committee.start]
        return next((each for each in tables if tables.count(each) > self.committee.f), None)

    @property
    def observers(self) -> dict[Member, int | None]:
        """Those that f + 1 members list, each with how far f + 1 have seen it get, if they have."""
        f, seen = self.committee.f, defaultdict(list)
        for report in self.reports.values():
            for observer, executed in dict(report.observers).items():
                seen[observer].append(-1 if executed is None else executed)
        heights = {each: sorted(at, reverse=True)[f] for each, at in seen.items() if len(at) > f}
        return {each: None if at < 0 else at for each, at in heights.items()}

    @property
    def version(self) -> int:
        """The application's version that f + 1 members have reached; 0 if that is not known."""
        versions = sorted((report.version for report in self.reports.values()), reverse=True)
        return versions[self.committee.f] if len(versions) > self.committee.f else 0

    @cached_property
    def evidence(self) -> dict[int, EquivocationProof]:
        """By member, two conflicting votes whose signatures have been checked here."""
        shown = (each for report in self.reports.values() for each in report.evidence)
        return {each.votes[0].signer: each for each in shown if _convicts(each, self.committee)}

    @property
    def problems(self) -> list[str]:
        """Everything that is wrong with a member, each as a sentence that names it."""
        return [
            f"Node {member.id}: {problem}"
            for member in self.committee.members
            for problem in self._problems_of(member.id)
        ]

    @property
    def is_whole(self) -> bool:
        """Whether there is a quorum, and nothing is wrong with any member."""
        return not (self.obstacle or self.problems)

    def _problems_of(self, id: int) -> Iterator[str]:
        report = self.reports.get(id)
        if report is None:
            yield self.causes.get(id, "it does not answer")
        elif report.problems:
            yield from report.problems
        elif report.role not in _WORKING:
            yield f"its role is {report.role}"
        elif (report.epoch, report.view) != (self.committee.epoch, self.view):
            yield f"it is still in view {report.view} of epoch {report.epoch}"
        if proof := self.evidence.get(id):
            vote = proof.votes[0]
            yield (
                f"it signed two conflicting {vote.kind.name.lower()} votes in view {vote.view} at "
                f"sequence {vote.sequence}. Remove it with `pbftnet member`."
            )

    def _working_views(self) -> Counter[int]:
        return Counter(
            report.view
            for report in self.reports.values()
            if report.role in _WORKING and report.epoch == self.committee.epoch
        )


async def survey(client: Client, timeout: float = 2.0) -> CommitteeStatus:
    """Ask every member of the latest committee that `client` can get proof of."""
    clock = asyncio.get_running_loop().time
    deadline = clock() + timeout
    while True:
        answers = await client.status(timeout)
        committee = client.committee
        reports = {id: report for id, report in answers.items() if report is not None}
        # A report can overtake the proof of the epoch that it speaks of.
        if clock() >= deadline or all(r.epoch <= committee.epoch for r in reports.values()):
            break
        await asyncio.sleep(0.02)
    silent = [member for member in committee.members if member.id not in reports]
    return CommitteeStatus(
        committee, reports, {each.id: _cause(client, each, timeout) for each in silent}
    )


def _cause(client: Client, member: Member, timeout: float) -> str:
    error = client.unreachable.get(member.id)
    return str(error or f"no answer from {member.address} within {timeout:g} s")


def _convicts(evidence: EquivocationProof, committee: Committee) -> bool:
    one, other = evidence.votes[0], evidence.votes[-1]
    member = committee.by_id.get(one.signer)
    place = (committee.id, one.kind, one.epoch, one.view, one.sequence)
    return (
        member is not None
        and one.digest != other.digest
        and all(
            verify(member.public_key, statement(*place, vote.digest), vote.signature)
            for vote in (one, other)
        )
    )
