"""Any sequence of calls by a faulty member, a hostile publisher and hostile trainers.

Three honest members settle as the platform does, but with scores that the publisher has rigged.
"""

import asyncio
import contextlib
from collections import Counter
from dataclasses import replace

import hypothesis
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from pbftnet_chain import ONE, Award, ChainKey, Fault, Phase, Reverted, Role, cid_of
from pbftnet_chain.contracts.eip712 import handover_digest
from pbftnet_chain.stores.cid import split_cid
from tests.chain.world import open_world, refused, send_dearly

BUDGET, BID_CAP, ROUNDS, FEE = 1000, 600, 4, 10**15
LONGER_THAN_THE_GRACE_S = 15 * 86400
HONEST = 0
TRAINERS = st.integers(0, 2)
SCORES = st.sampled_from([-ONE, -ONE // 3, 0, ONE])
JUNK = cid_of(b"junk")


class HostileTask(RuleBasedStateMachine):
    def __init__(self, run, world, publisher, trainers, bystander, seen):
        super().__init__()
        self.run, self.world, self.seen = run, world, seen
        self.publisher, self.trainers, self.bystander = publisher, trainers, bystander
        self.faulty = world.members[3]
        # Payments go to addresses that pay no gas, so that their balances are exact.
        self.pockets = [ChainKey.generate().address for _ in range(len(trainers) + 1)]
        self.earned, self.claimed, self.refunded = Counter(), Counter(), 0
        self.bids, self.settled = {}, []

    @initialize(publish_seconds=st.sampled_from([1, 1800]))
    def publish(self, publish_seconds):
        terms = {"rounds": ROUNDS, "budget": BUDGET, "bid_cap": BID_CAP, "fee": FEE}
        terms |= {"publish_seconds": publish_seconds, "reputation_threshold": -1}
        self.task, _, _ = self.run(self.world.task(self.trainers[:2], self.publisher, **terms))

    def attempt(self, name, call):
        with contextlib.suppress(Reverted):
            result = self.run(call)
            self.seen[name] += bool(result)
            return result
        return None

    # Trainers

    @rule(who=TRAINERS, joins=st.booleans())
    def join_or_leave(self, who, joins):
        self.attempt("roster", (self.task.join if joins else self.task.leave)(self.trainers[who]))

    @rule(bids=st.dictionaries(TRAINERS, st.sampled_from([1, 450, BID_CAP, BID_CAP + 1])))
    def upload(self, bids):
        for who, bid in bids.items():
            call = self.task.upload(self.trainers[who], len(self.settled) + 1, JUNK, bid)
            if self.attempt("upload", call):
                assert who not in self.bids and bid <= BID_CAP
                self.bids[who] = bid

    @rule(who=TRAINERS)
    def claim(self, who):
        paid = self.run(self.task.claim(self.trainers[who], self.pockets[who]))
        self.seen["claim"] += bool(paid)
        assert paid == self.earned[who] - self.claimed[who]
        self.claimed[who] += paid

    # The publisher

    @rule(delivers=st.booleans())
    def promise_a_reference(self, delivers):
        self.run(self.task.expect_reference(self.publisher))
        if delivers:
            round = len(self.settled) + 1
            self.attempt("reference", self.task.upload_reference(self.publisher, round, JUNK))

    @rule(stops=st.booleans())
    def stop_or_refund(self, stops):
        if stops:
            self.run(self.task.stop(self.publisher))
        elif paid := self.attempt("refund", self.task.refund(self.publisher, self.pockets[-1])):
            self.refunded += paid

    # The faulty member

    @rule(count=st.integers(1, 3))
    def burn_fees(self, count):
        self.run(send_dearly(self.task, self.faulty, "postKeys", split_cid(JUNK), count))

    @rule()
    def forge_and_replay(self):
        awards = [Award(self.trainers[who].address, 0, fault=Fault.PROVEN) for who in self.bids]
        forged = self.run(self.world.propose(self.task, awards))
        stolen = [self.world.sign(old) for old in self.settled[-1:]]
        for signatures in [self.world.sign(forged, [self.faulty] * 3), *stolen]:
            assert not self.attempt("forgery", self.task.settle(self.faulty, forged, signatures))
        for old in self.settled[-1:]:
            assert not self.run(self.task.settle(self.faulty, old, self.world.sign(old)))

    @rule()
    def seize_the_committee(self):
        meta, members = self.world.meta, self.world.committee.members[3:]
        consent = self.faulty.sign(handover_digest(meta.chain.id, meta.address, 1, members))
        with refused("too few"):
            self.run(meta.hand_over(self.faulty, 1, members, [consent]))

    # The honest members

    @rule(scores=st.tuples(SCORES, SCORES, SCORES), withheld=st.sets(TRAINERS))
    def settle(self, scores, withheld):
        """Whatever came before, a round with an upload closes in time, and can be settled."""
        self.run(self.world.pass_time(3600))
        if not self.bids:
            return
        if self.task.settings.publish_seconds == 1800:
            withheld -= {HONEST}
        awards, left = [], BUDGET
        for who, bid in self.bids.items():
            payment = bid if scores[who] > 0 and who not in withheld and bid <= left else 0
            fault = Fault.WITHHELD if who in withheld else Fault.NONE
            awards.append(Award(self.trainers[who].address, scores[who], payment, fault))
            self.earned[who] += payment
            self.seen["honest loss"] += who == HONEST and (scores[who] < 0 or who in withheld)
            left -= payment
        settlement = self.run(self.world.propose(self.task, awards))
        if left < BUDGET:
            unpaid = replace(settlement, awards=tuple(a._replace(payment=0) for a in awards))
            with refused("without a payment"):
                self.run(self.task.settle(self.faulty, unpaid, self.world.sign(unpaid)))
        relay = self.world.members[0]
        assert self.run(self.task.settle(relay, settlement, self.world.sign(settlement)))
        self.bids = {}
        self.settled.append(settlement)

    @rule(bids=st.tuples(*[st.integers(1, BID_CAP)] * 3), score=SCORES, withheld=st.sets(TRAINERS))
    def play_a_whole_round(self, bids, score, withheld):
        self.upload(dict(enumerate(bids)))
        self.settle((score, ONE, ONE), withheld)

    @invariant()
    def the_escrow_adds_up(self):
        funds = self.run(self.task.funds())
        claimable = sum(self.run(self.task.account(t.address)).claimable for t in self.trainers)
        assert funds.escrow == ROUNDS * BUDGET + (ROUNDS + 2) * FEE
        assert (
            funds.escrow == funds.paid + claimable + funds.fees + funds.refunded + funds.remaining
        )
        assert (funds.paid, funds.refunded) == (self.claimed.total(), self.refunded)
        assert claimable == self.earned.total() - self.claimed.total()
        assert funds.fees <= min(len(self.settled) + 3, ROUNDS + 2) * FEE
        assert self.run(self.world.chain.balance(self.task.address)) == claimable + funds.remaining

    def teardown(self):
        """The task ends without the publisher's help, and everyone gets what it is owed."""
        self.settle((ONE, ONE, ONE), set())
        self.run(self.world.pass_time(LONGER_THAN_THE_GRACE_S))
        status = self.run(self.task.status())
        assert (status.phase, status.last_round) == (Phase.ENDED, len(self.settled))
        self.stop_or_refund(stops=False)
        for who in range(len(self.trainers)):
            self.claim(who)
        held = [self.run(self.world.chain.balance(pocket)) for pocket in self.pockets]
        assert held == [*(self.earned[who] for who in range(3)), self.refunded]
        assert self.run(self.world.chain.balance(self.task.address)) == 0

        assert self.run(self.world.meta.open_tasks()) == []
        honest, bystander = (
            self.run(self.world.meta.reputation(key.address)).indirect
            for key in (self.trainers[HONEST], self.bystander)
        )
        assert honest >= bystander > 0


async def equal_newcomers(world, publisher):
    """Two trainers with the same good name, so that fading cannot pass for a loss."""
    task, _, twins = await world.task(2, publisher, rounds=1)
    await world.play_round(task, twins, [ONE, ONE])
    await task.refund(publisher)
    return twins


def test_no_party_can_stall_a_round_take_work_unpaid_or_ruin_a_name(anvil):
    seen = Counter()
    with asyncio.Runner() as runner:
        run, stack = runner.run, contextlib.AsyncExitStack()
        try:
            world = run(stack.enter_async_context(open_world(anvil, min_rounds=1, min_trainers=1)))
            fair, hostile = run(world.accounts(2, Role.PUBLISHER))
            accomplices = run(world.accounts(2, Role.TRAINER))

            def start():
                honest, bystander = run(equal_newcomers(world, fair))
                return HostileTask(run, world, hostile, [honest, *accomplices], bystander, seen)

            run_state_machine_as_test(
                start,
                settings=settings(
                    max_examples=12,
                    stateful_step_count=16,
                    deadline=None,
                    derandomize=True,
                    phases=[hypothesis.Phase.generate],  # Shrinking would take minutes.
                    suppress_health_check=list(HealthCheck),
                ),
            )
        finally:
            run(stack.aclose())
    wanted = ("roster", "upload", "reference", "honest loss", "claim", "refund")
    assert all(seen[name] for name in wanted), seen
