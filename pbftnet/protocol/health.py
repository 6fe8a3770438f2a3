"""Why a replica, or the committee as it sees it, cannot do its work."""

from collections.abc import Iterator

from pbftnet.protocol.applying.applier import Applier
from pbftnet.protocol.consensus.consensus import Consensus
from pbftnet.protocol.consensus.divergence import Divergence
from pbftnet.protocol.consensus.peers import Peers
from pbftnet.protocol.execution.executor import Executor
from pbftnet.protocol.limits import Limits

LOST_FOLDER = (
    "it found no mark in its data folder, so it has lost its promises. It follows along, but "
    "neither votes nor answers reads until it is replaced with `pbftnet member replace`."
)
_STALLED_TIMEOUTS = 4


def role_of(id: int, consensus: Consensus, is_observer: bool) -> str:
    if id not in consensus.committee.by_id:
        return "observer" if is_observer else "retired"
    if not consensus.may_vote:
        return "follower"
    if not consensus.ordering.active:
        return "changing view"
    return "primary" if consensus.ordering.primary == id else "backup"


def state_problems(executor: Executor, applier: Applier, divergence: Divergence) -> Iterator[str]:
    versions, needed = executor.versions, applier.missing_version
    if needed is not None and needed > versions[-1]:
        yield (
            f"it waits for newer code: the committee is at version {needed} of the application, "
            f"and this code has up to {versions[-1]}."
        )
    elif needed is not None:
        yield (
            f"it waits for `pbftnet upgrade {versions[0]}`, and the others' snapshot after it: "
            f"its state is of version {needed}, for which this code has no rules. Only a quorum "
            f"that has them can make the switch: set `oldest_version = {needed}` and keep those "
            "rules, or run the earlier code until then."
        )
    elif divergence.has_given_up:
        yield (
            "it has no state: its code gave another than its log or the committee, so it waits for "
            "a snapshot from the others. If none of them has a state, go back to the earlier code."
        )
    elif not executor.has_state:
        yield "it has no state yet, and waits for a snapshot from the other members."
    elif divergence.dispute is not None:
        yield divergence.dispute
    elif not divergence.is_trusted:
        yield "its state differed before it stopped, and it serves nobody until it agrees again."
    if applier.checks.failure is not None:
        yield f"its state cannot be saved, which will stop it: {applier.checks.failure}"[:1024]


def committee_problems(
    consensus: Consensus, peers: Peers, is_able: bool, stalled_s: float, limits: Limits
) -> Iterator[str]:
    committee = consensus.committee
    heard = {id: peer.status for id, peer in peers.members.items() if peer.status}
    unable = [id for id, status in heard.items() if not status.is_able]
    if unable and len(heard) - len(unable) + is_able < committee.quorum:
        yield (
            f"there is no quorum without nodes {', '.join(map(str, unable))}, which cannot vote or "
            "execute. Each says why."
        )
    if stalled_s > _STALLED_TIMEOUTS * consensus.suspicion.timeout_s:
        yield f"work has waited for {stalled_s:.0f} s, and nothing has been executed."
    error_s = peers.clock_error_s()
    if abs(error_s) > limits.clock_skew_s:
        yield (
            f"its clock is {abs(error_s):.0f} s {'ahead of' if error_s > 0 else 'behind'} the "
            f"other members'. They must be within {limits.clock_skew_s:.0f} s of each other."
        )
