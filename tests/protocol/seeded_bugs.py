"""Protocol bugs, each a small edit to the source of one function, applied only in a test."""

import inspect
import sys
import textwrap
from typing import NamedTuple

from pbftnet.protocol import outbox
from pbftnet.protocol.client import core
from pbftnet.protocol.consensus import (
    catch_up,
    consensus,
    mempool,
    ordering,
    suspicion,
    view_change,
)
from pbftnet.protocol.execution import executor, reads, sessions, snapshots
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
        view_change, "plan_view", "certificate.view > known.view", "certificate.view < known.view"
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
        certificates.VoteSet, "certify", "v.digest == digest and ", ""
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
    "bundles' signatures unchecked": Bug(mempool.Mempool, "is_authentic", "return False", "pass"),
    "reads do not wait": Bug(reads.Reads, "answer", "min(mark, vote_mark)", "0"),
    "the client takes one reply": Bug(core.ClientCore, "_on_reply", "self.committee.f", "0"),
    "the client takes one answer": Bug(
        core.ClientCore, "_on_answer", ">= committee.quorum", ">= 1"
    ),
    "catch-up believes any decision": Bug(
        catch_up.CatchUp, "on_decisions", "not notary.is_valid(certificate, Kind.COMMIT)", "False"
    ),
    "endorsement is not required": Bug(
        executor.Executor, "_guard", "bundle.endorsement is None", "False"
    ),
    "censorship goes unnoticed": Bug(
        suspicion.Suspicion, "judge_primary", "late = self._watch()", "late = False"
    ),
}
