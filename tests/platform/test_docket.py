"""The committee's replicated state, without a network."""

import asyncio
import subprocess
import sys

import msgpack
import pytest

import pbftnet
from pbftnet_learner import Referee
from pbftnet_learner.committee import state as docket
from pbftnet_learner.committee.state import (
    WITHHELD,
    Holdings,
    ModelProposal,
    Signature,
    Subject,
    VerdictProposal,
    to_value,
)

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
    return app, app.desk.docket.case(ROUND)


def test_a_lying_member_neither_drops_an_update_nor_words_a_reason():
    lie = {"held": "a lie", "bad": "a lie"}
    _, case = opened(lie, {"bad": "truncated"}, {"bad": "truncated"})
    assert case.refused == {"bad": "truncated"}


def test_an_update_that_only_one_member_claims_takes_no_part():
    _, case = opened({}, {"late": WITHHELD}, {"late": "a lie"})
    assert case.refused == {"late": WITHHELD}


def test_a_case_needs_a_quorum_of_present_members_who_see_the_same_round():
    app = Referee()
    for _ in range(3):
        send(app, 0, Holdings(ROUND))
    send(app, 1, Holdings(ROUND))
    send(app, 2, Holdings(Subject("task", 1, b"other inputs")))
    send(app, 3, Holdings(ROUND, void="no model"))
    send(app, 4, Holdings(ROUND), committee(1, 2, 3, 4))
    assert not app.desk.docket.cases
    send(app, 2, Holdings(ROUND), committee(1, 2, 3, 4))
    assert app.desk.docket.case(ROUND)


def test_the_first_proposal_on_the_agreed_inputs_wins():
    app, case = opened()
    assert not send(app, 3, Holdings(ROUND, {"late": WITHHELD}))
    assert not send(app, 0, ModelProposal(ROUND, "verdict", "too early"))
    assert not send(app, 0, VerdictProposal(ROUND, b"other lists", "wrong"))
    assert send(app, 1, VerdictProposal(ROUND, case.lists, "verdict"))
    assert not send(app, 0, VerdictProposal(ROUND, case.lists, "second"))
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
        (0, to_value(Holdings(ROUND, dict.fromkeys(map(str, range(257)), "")))),
        (0, to_value(Holdings(Subject("task", 2**70, b"")))),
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
    for number in range(2 * docket.MAX_TASKS):
        send(app, 0, Holdings(Subject(str(number), 1, b"")))
    sizes = {member: len(tasks) for member, tasks in app.desk.docket.holdings.items()}
    assert sizes == {0: docket.MAX_TASKS, 1: 1}


def test_a_snapshot_restores_the_same_state():
    app, case = opened({"a": "bad"}, {"a": "bad"}, {})
    send(app, 0, VerdictProposal(ROUND, case.lists, "verdict"))
    send(app, 0, ModelProposal(ROUND, "verdict", "model"))
    send(app, 3, Signature(ROUND, b"signed"))
    send(app, 1, Holdings(Subject("task", 2, b"next")))
    copy = Referee()
    copy.restore(msgpack.unpackb(msgpack.packb(app.snapshot()), strict_map_key=False))
    assert copy.desk.docket == app.desk.docket


async def test_a_member_endorses_only_what_it_has_worked_out_itself():
    app, case = opened()
    right, wrong = (VerdictProposal(ROUND, case.lists, cid) for cid in ("right", "wrong"))
    assert app.needs_validation(to_value(right))
    assert app.needs_validation(to_value(ModelProposal(ROUND, "right", "model")))
    answers = asyncio.gather(*(app.validate(to_value(each)) for each in (right, wrong)))
    await asyncio.sleep(0.01)
    assert not answers.done()
    app.desk.findings["task"] = right
    app.desk.changed.notify()
    assert await answers == [True, False]


def test_members_never_import_torch():
    code = "import sys; from pbftnet_learner import Referee; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
