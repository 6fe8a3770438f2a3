"""An operator's side of a change of members or clients, and the committee file after it."""

import asyncio
from dataclasses import replace

from pbftnet.admin.bootstrap import local_members
from pbftnet.admin.status import CommitteeStatus, survey
from pbftnet.client.client import DEFAULT_TIMEOUT_S, Client, connect
from pbftnet.config.file import Config
from pbftnet.errors import OutcomeUnknown, PbftnetError, Refused
from pbftnet.protocol.execution.changes import Approval, Change
from pbftnet.protocol.wire.committee import Committee

_POLL_S = 0.02
_PATIENCE_S = 5.0
_CAUGHT_UP_SLOTS = 1000
"""About what a busy committee orders between two heartbeats."""


async def approve_change(
    config: Config, change: Change, timeout: float = DEFAULT_TIMEOUT_S
) -> tuple[Approval, Config | None]:
    """Approve with each member's key in this folder, until there are enough approvals.

    Once the change is in force, also gives the committee file as it should then be, unless the
    only key here is the one that was removed. Nothing is written.
    """
    ids = [id for id in local_members(config) if id in config.committee.by_id]
    if not ids:
        raise Refused("only members approve changes, and this folder holds only observers' keys")
    ids.sort(key=lambda id: (id != change.remove, id))
    async with connect(config, config.node_key_path(ids[-1])) as observer:
        before = await survey(observer, min(timeout, _PATIENCE_S))
        committee = before.committee
        approval = Approval((), committee.quorum, done=True)
        if not _has_newcomer(committee, change):
            _check_liveness(before, change)
            _check_readiness(before, change)
            for id in _still_members(ids, committee):
                async with connect(config, config.node_key_path(id)) as client:
                    approval = await client.approve(change, timeout=timeout, epoch=committee.epoch)
                if approval.done:
                    break
        if not approval.done or ids == [change.remove]:
            return approval, None
        return approval, await _config_after(observer, change, timeout)


def current_config(config: Config, found: CommitteeStatus) -> Config:
    """The committee file for the epoch that `found` has proof of."""
    committee, clients = found.committee, found.clients
    if clients is None:
        raise PbftnetError(
            f"{len(found.reports)} of {len(committee.members)} members answer, which is too few "
            "to say how the committee stands. See `pbftnet status`."
        )
    # Nodes that start in epoch 0 must all start from the founding clients.
    clients = clients if committee.epoch else config.clients
    observers = tuple(found.observers)
    ids = {*committee.by_id, *(each.id for each in observers)}
    listen = {id: address for id, address in config.listen.items() if id in ids}
    return replace(config, committee=committee, clients=clients, observers=observers, listen=listen)


def _has_newcomer(committee: Committee, change: Change) -> bool:
    return change.add in committee.members and change.remove not in committee.by_id


def _still_members(ids: list[int], committee: Committee) -> list[int]:
    if present := [id for id in ids if id in committee.by_id]:
        return present
    raise Refused("the keys in this folder belong to members that have been removed")


def _check_liveness(found: CommitteeStatus, change: Change) -> None:
    committee, voters = found.committee, found.voters
    if len(voters) < committee.quorum:
        cause = next((f" ({each.rstrip('.')})" for each in found.causes.values()), "")
        raise Refused(f"there is no quorum: {found.obstacle}{cause}. See `pbftnet status`.")
    idle = [each for each in voters.values() if not each.is_serving]
    if len(voters) - len(idle) < committee.quorum:
        cause = next((f" Node {each.id}: {each.problems[0]}" for each in idle if each.problems), "")
        raise Refused(f"there is no quorum: {found.obstacle}.{cause}")
    if not change.changes_members:
        return
    successor = change.successor(committee)
    absent = [m.id for m in successor.members if m.id not in voters and m != change.add]
    if absent and len(successor.members) - len(absent) < successor.quorum:
        raise Refused(
            f"that would leave no quorum, since node {absent[0]} takes no part. "
            "Start, remove or replace it first."
        )


def _check_readiness(found: CommitteeStatus, change: Change) -> None:
    observers = found.observers
    if change.add is not None and change.add in observers:
        executed = observers[change.add]
        if executed is None or executed + _CAUGHT_UP_SLOTS < found.executed:
            state = "not connected" if executed is None else f"at {executed} of {found.executed}"
            raise Refused(f"observer {change.add.id} is {state}. Let it catch up first.")
    if change.version is not None:
        reports = found.voters.values()
        agreed = max(found.version, 1)
        ready = sum(
            each.code_versions[0] <= change.version <= each.code_versions[1] for each in reports
        )
        # The next version may be installed after the switch. A further one is probably a slip.
        if change.version > agreed + 1 and ready < found.committee.quorum:
            raise Refused(
                f"the committee is at version {agreed}, and only {ready} of its nodes have the "
                f"code of version {change.version}. Install that, or go one version at a time."
            )


async def _config_after(observer: Client, change: Change, timeout: float) -> Config:
    try:
        async with asyncio.timeout(timeout):
            while not _shows(found := await survey(observer, timeout=0.5), change):
                await asyncio.sleep(_POLL_S)
    except TimeoutError:
        raise OutcomeUnknown(
            "the change is approved, but was not seen to take effect. On a chain, the nodes must "
            "sign it first. See `pbftnet status` and their logs, then run `pbftnet member update`."
        ) from None
    return current_config(observer.config, found)


def _shows(found: CommitteeStatus, change: Change) -> bool:
    members, clients = found.committee.by_id, found.clients
    if clients is None or change.remove in members:
        return False
    if change.version is not None:
        return found.version >= change.version
    if change.changes_observers:
        observers = found.observers
        has_left = all(each.id != change.remove_observer for each in observers)
        return has_left and (change.add_observer is None or change.add_observer in observers)
    if change.add_client is not None:
        return change.add_client in clients.items()
    return change.remove_client not in clients and (change.add is None or change.add.id in members)
