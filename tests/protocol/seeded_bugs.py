"""Protocol bugs, each a small edit to the source of one function, applied only in a test."""

import inspect
import sys
import textwrap
from typing import NamedTuple

from pbftnet.protocol import driver, outbox, replica
from pbftnet.protocol.client import core, queries, watch
from pbftnet.protocol.consensus import (
    catch_up,
    consensus,
    mempool,
    ordering,
    suspicion,
    view_change,
)
from pbftnet.protocol.execution import runner, sessions, snapshots
from pbftnet.protocol.serving import reads, watches
from pbftnet.protocol.wire import certificates, committee
from pbftnet.storage import store


class Bug(NamedTuple):
    owner: object
    function: str
    right: str
    wrong: str

    def plant(self, monkeypatch):
        function = inspect.getattr_static(self.owner, self.function)
        module = sys.modules[function.__module__]
        source = textwrap.dedent(inspect.getsource(function))
        assert source.count(self.right) == 1, "the source has moved on; mend this bug's text"
        defined = {}
        exec(source.replace(self.right, self.wrong), vars(module), defined)
        planted = defined[self.function]
        if inspect.ismodule(self.owner):
            monkeypatch.setattr(function, "__code__", planted.__code__)
        else:
            monkeypatch.setattr(self.owner, self.function, planted)


BUGS = {
    "a quorum one short": Bug(committee, "quorum_size", "// 2", "// 2 - 1"),
    "new-view unchecked": Bug(
        view_change.ViewChanges,
        "is_valid_new_view",
        "each.view == new_view.view and self.is_valid(each)",
        "True",
    ),
    "new view takes the lowest view's batch": Bug(
        view_change, "plan_view", "max(claims[sequence])", "min(claims[sequence])"
    ),
    "new view forgets what was prepared": Bug(
        view_change, "plan_view", "in view_change.prepared", "in ()"
    ),
    "one signer counts many times": Bug(
        certificates.Notary,
        "is_valid",
        "len(dict(signatures)) == len(signatures)",
        "len(signatures)",
    ),
    "votes count for any batch": Bug(
        certificates.VoteSet, "matching", "v.digest == digest and ", ""
    ),
    "sending before the sync": Bug(
        outbox.Outbox, "broadcast_after_sync", "self._archive.appended", "0"
    ),
    "the log is never synced": Bug(store.Sync, "run", "self.disk.sync(name)", "pass"),
    "prepared certificates are not kept": Bug(
        ordering.Ordering, "_commit_if_prepared", "self._outbox.persist(Prepared(certificate))", ""
    ),
    "view-changes are not kept": Bug(
        consensus.Consensus, "_leave_for", "self._outbox.persist(view_change)", ""
    ),
    "a restart forgets accepted proposals": Bug(
        consensus.Consensus, "recover", "Accepted | Prepared", "Prepared"
    ),
    "no session table in the snapshot": Bug(snapshots, "restore", "header.clients", "{}"),
    "no eviction floor": Bug(
        sessions.Sessions, "standing", "bundle.first_sent_after < record.floor", "False"
    ),
    "requests run out of order": Bug(
        sessions.Sessions, "standing", "else Standing.EARLY", "else Standing.DUE"
    ),
    "bundles' signatures unchecked": Bug(
        mempool.Mempool,
        "vouches_for",
        "not bundle.is_authentic(self._committee, self._signer)",
        "False",
    ),
    "reads do not wait": Bug(reads.Reads, "answer", "min(line.groups[0].mark, vote_mark)", "0"),
    "the client takes one reply": Bug(core.ClientCore, "_on_reply", "self.committee.f", "0"),
    "the client takes one answer": Bug(
        core.ClientCore, "_on_answer", ">= committee.quorum", ">= 1"
    ),
    "catch-up believes any decision": Bug(
        catch_up.CatchUp, "on_decisions", "not is_decided(batch, certificate, notary)", "False"
    ),
    "endorsement is not required": Bug(
        runner.Runner, "_screened", "bundle.endorsement is not None", "True"
    ),
    "censorship goes unnoticed": Bug(
        suspicion.Suspicion, "judge_primary", "self._track(due_tick)", "None"
    ),
    "a new-view on f+1 view-changes": Bug(
        view_change.ViewChanges,
        "is_valid_new_view",
        "== self._committee.quorum",
        "> self._committee.f",
    ),
    "endorsements' signatures unchecked": Bug(
        runner.Runner, "_judge", "notary.is_valid(endorsement, Kind.ENDORSEMENT)", "True"
    ),
    "a fast read on f+1 answers": Bug(
        core.ClientCore, "_on_answer", ">= committee.quorum", "> committee.f"
    ),
    "a quorum's prepares decide": Bug(
        ordering.Ordering,
        "_commit_if_prepared",
        "slot.prepared = certificate",
        "slot.prepared = certificate; self._decide(slot, certificate)",
    ),
    "new view forgets what was accepted": Bug(
        view_change, "plan_view", "in view_change.accepted", "in ()"
    ),
    "replies' vouchers unchecked": Bug(
        core.ClientCore, "_on_reply", "compare_digest(voucher, m.reply_voucher(key, reply))", "True"
    ),
    "answers' vouchers unchecked": Bug(
        queries.Asked, "count", "if key and compare_digest(", "if key or compare_digest("
    ),
    "a watcher believes one member": Bug(watch.WatchState, "on_notices", "committee.f + 1", "1"),
    "notices reach every client": Bug(
        watches.Watches, "_read", "name in audiences[position]", "True"
    ),
    "nothing is ordered for a tick": Bug(
        driver.Driver, "tick", "due_ms is not None and wall_s * 1000 >= due_ms", "False"
    ),
    "an epoch is announced before its proof is synced": Bug(
        replica.Replica, "_on_trusted", "self.outbox.hold_everything()", "pass"
    ),
    "a fetch is budgeted without the tags": Bug(
        catch_up, "serve", "len(encode(decisions[-1]))", "batch.size"
    ),
}
