"""The committee's replicated state, without a network."""

import asyncio
import subprocess
import sys
from functools import partial

import msgpack
import pytest

import pbftnet
from pbftnet_learner import Referee
from pbftnet_learner.committee.state import (
    MAX_TASKS,
    Holdings,
    KeyGrant,
    KeyRequest,
    ModelProposal,
    Signature,
    Subject,
    VerdictProposal,
    to_value,
)
from pbftnet_learner.verdict_file import WITHHELD

ROUND = Subject("task", 1, b"inputs")


def committee(*ids):
    return pbftnet.Committee(bytes(32), tuple(pbftnet.Member(i, bytes([i]) * 32, "") for i in ids))


FOUR = committee(0, 1, 2, 3)


def send(app, member, request, members=FOUR):
    value = request if isinstance(request, dict | list | int) else to_value(request)
    return app.execute(value, pbftnet.Context(f"node-{member}", member, 1, 1, 0.0, members))


def opened(*missing):
    app = Referee()
    for member, each in enumerate(missing or [{}] * 3):
        send(app, member, Holdings(ROUND, each))
    return app, app.shared.replicated.record(ROUND)


def test_a_lying_member_neither_drops_an_update_nor_words_a_reason():
    lie = {"held": "a lie", "bad": "a lie"}
    _, record = opened(lie, {"bad": "truncated"}, {"bad": "truncated"})
    assert record.refused == {"bad": "truncated"}


def test_an_update_that_only_one_member_claims_takes_no_part():
    _, record = opened({}, {"late": WITHHELD}, {"late": "a lie"})
    assert record.refused == {"late": WITHHELD}


def test_a_record_needs_a_quorum_of_present_members_who_see_the_same_round():
    app = Referee()
    for _ in range(3):
        send(app, 0, Holdings(ROUND))
    send(app, 1, Holdings(ROUND))
    send(app, 2, Holdings(Subject("task", 1, b"other inputs")))
    send(app, 3, Holdings(ROUND, void="no model"))
    send(app, 4, Holdings(ROUND), committee(1, 2, 3, 4))
    assert not app.shared.replicated.rounds
    send(app, 2, Holdings(ROUND), committee(1, 2, 3, 4))
    assert app.shared.replicated.record(ROUND)


def test_the_first_proposal_on_the_agreed_inputs_wins():
    app, record = opened()
    assert not send(app, 3, Holdings(ROUND, {"late": WITHHELD}))
    assert not send(app, 0, ModelProposal(ROUND, "verdict", "too early"))
    assert not send(app, 0, VerdictProposal(ROUND, b"other lists", "wrong"))
    assert send(app, 1, VerdictProposal(ROUND, record.lists, "verdict"))
    assert not send(app, 0, VerdictProposal(ROUND, record.lists, "second"))
    assert not send(app, 0, ModelProposal(ROUND, "second", "wrong"))
    assert send(app, 2, ModelProposal(ROUND, "verdict", "model"))
    assert not send(app, 0, ModelProposal(ROUND, "verdict", "second"))
    assert send(app, 2, Signature(ROUND, b"signed"))
    progress = {"round": 1, "verdict": "verdict", "model": "model", "signed_by": [2]}
    assert app.query(None, None) == {"task": progress}


@pytest.mark.parametrize(
    "member, request_",
    [
        (None, to_value(Holdings(ROUND))),
        (0, 5),
        (0, {"type": "holdings"}),
        (0, to_value(Holdings(ROUND, {"trainer": "x" * 301}))),
        (0, to_value(Holdings(ROUND, dict.fromkeys(map(str, range(258)), "")))),
        (0, to_value(Holdings(Subject("task", 2**70, b"")))),
        (None, to_value(KeyRequest("task", [b"key"]))),
        (0, to_value(KeyRequest("task", [b"key"] * 260))),
        (0, to_value(KeyGrant("task", 1, {b"key": bytes(81)}))),
    ],
)
def test_strangers_and_junk_change_nothing(member, request_):
    app = Referee()
    with pytest.raises(pbftnet.Reject):
        send(app, member, request_)
    assert app.snapshot() == Referee().snapshot()


def test_a_flooding_member_fills_only_its_own_share():
    app = Referee()
    send(app, 1, Holdings(ROUND))
    for number in range(2 * MAX_TASKS):
        send(app, 0, Holdings(Subject(str(number), 1, b"")))
    sizes = {member: len(tasks) for member, tasks in app.shared.replicated.holdings.items()}
    assert sizes == {0: MAX_TASKS, 1: 1}


def test_a_snapshot_restores_the_same_state():
    app, record = opened({"a": "bad"}, {"a": "bad"}, {})
    send(app, 0, VerdictProposal(ROUND, record.lists, "verdict"))
    send(app, 0, ModelProposal(ROUND, "verdict", "model"))
    send(app, 3, Signature(ROUND, b"signed"))
    send(app, 1, Holdings(Subject("task", 2, b"next")))
    send(app, 1, KeyRequest("task", [b"\xff key"]))
    send(app, 2, KeyGrant("task", 1, {b"\xff key": b"wrap"}))
    copy = Referee()
    copy.restore(msgpack.unpackb(msgpack.packb(app.snapshot()), strict_map_key=False))
    assert copy.shared.replicated == app.shared.replicated
    # Nodes compare these bytes, and one of them may have restarted.
    assert msgpack.packb(copy.snapshot()) == msgpack.packb(app.snapshot())


def test_only_requested_keys_are_granted_and_no_grant_displaces_another():
    app = Referee()
    wanted = partial(app.shared.replicated.wanted_keys, 3, "task")
    assert not send(app, 0, KeyGrant("task", 3, {b"a": b"unasked"}))
    send(app, 3, KeyRequest("task", [b"a", b"b"]))
    assert send(app, 1, KeyGrant("task", 3, {b"a": b"sound"}))
    assert send(app, 0, KeyGrant("task", 3, {b"a": b"junk", b"c": b"unasked"}))
    assert wanted() == {b"a": {1: b"sound", 0: b"junk"}, b"b": {}}
    send(app, 3, KeyRequest("task", [b"a"]))
    assert wanted() == {b"a": {1: b"sound", 0: b"junk"}}
    send(app, 1, KeyRequest("task", []), committee(0, 1, 2, 4))
    assert wanted() == {}, "a former member's request is dropped"


async def test_a_member_endorses_only_what_it_has_worked_out_itself(caplog):
    app, record = opened()
    right, wrong = (VerdictProposal(ROUND, record.lists, cid) for cid in ("right", "wrong"))
    assert app.needs_validation(to_value(right))
    assert app.needs_validation(to_value(ModelProposal(ROUND, "right", "model")))
    answers = asyncio.gather(*(app.validate(to_value(each)) for each in (right, wrong)))
    await asyncio.sleep(0.01)
    assert not answers.done()
    app.shared.findings["task"] = right
    app.shared.changed.notify()
    assert await answers == [True, False]
    assert "proposes 'wrong', and this one has right" in caplog.text


def test_members_never_import_torch():
    code = "import sys; from pbftnet_learner import Referee; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
