"""Any sequence of calls keeps the books balanced, against a model kept here."""

import asyncio
import contextlib
from collections import Counter

import hypothesis
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from pbftnet_chain import Award, ChainKey, Phase, Reverted, Role, cid_of
from pbftnet_chain.devnet import run_devnet
from tests.chain.services import run_anvil
from tests.chain.world import open_world

BUDGET, BID_CAP, ROUNDS = 1000, 600, 4
TRAINERS = st.integers(0, 2)
outcomes = Counter()


class Books(RuleBasedStateMachine):
    def __init__(self, run, world, publisher, trainers):
        super().__init__()
        self.run, self.world, self.publisher, self.trainers = run, world, publisher, trainers
        terms = {"rounds": ROUNDS, "budget": BUDGET, "bid_cap": BID_CAP, "first_roster": 2}
        self.task, _, _ = run(world.task(trainers[:2], publisher, **terms))
        # Payments go to addresses that pay no gas, so that their balances are exact.
        self.pockets = [ChainKey.generate().address for _ in range(len(trainers) + 1)]
        self.earned, self.claimed, self.refunded = Counter(), Counter(), 0
        self.bids, self.settled, self.sent = {}, 0, []

    def attempt(self, name, call):
        with contextlib.suppress(Reverted):
            result = self.run(call)
            outcomes[name] += bool(result)
            return result
        return None

    @rule(who=TRAINERS, joins=st.booleans())
    def join_or_leave(self, who, joins):
        self.attempt("roster", (self.task.join if joins else self.task.leave)(self.trainers[who]))

    @rule(bids=st.dictionaries(TRAINERS, st.sampled_from([1, 450, BID_CAP, BID_CAP + 1])))
    def upload(self, bids):
        for who, bid in bids.items():
            call = self.task.upload(self.trainers[who], self.settled + 1, cid_of(b""), bid)
            if self.attempt("upload", call):
                assert who not in self.bids and bid <= BID_CAP
                self.bids[who] = bid

    @rule(seconds=st.sampled_from([3600, 15 * 86400]))
    def wait(self, seconds):
        self.run(self.world.pass_time(seconds))

    @rule(payments=st.lists(st.tuples(TRAINERS, st.integers(0, BID_CAP + 1)), max_size=3))
    def settle_anyhow(self, payments):
        awards = [Award(self.trainers[who].address, 0, wei) for who, wei in payments]
        settlement = self.run(self.world.propose(self.task, awards))
        call = self.task.settle(self.publisher, settlement, self.world.sign(settlement))
        if self.attempt("settle", call):
            assert len(dict(payments)) == len(payments)
            assert all(wei <= self.bids[who] for who, wei in payments)
            assert sum(dict(payments).values()) <= BUDGET and not self.refunded
            self.earned.update(dict(payments))
            self.bids, self.settled = {}, self.settled + 1
            self.sent.append(settlement)

    @rule(bids=st.tuples(*[st.integers(1, BID_CAP)] * 3))
    def pay_a_whole_round(self, bids):
        self.upload(dict(enumerate(bids)))
        self.wait(3600)
        self.settle_anyhow(list(self.bids.items()))

    @rule()
    def replay(self):
        for old in self.sent[-2:]:
            assert not self.run(self.task.settle(self.publisher, old, self.world.sign(old)))

    @rule(who=TRAINERS)
    def claim(self, who):
        paid = self.run(self.task.claim(self.trainers[who], self.pockets[who]))
        outcomes["claim"] += bool(paid)
        assert paid == self.earned[who] - self.claimed[who]
        self.claimed[who] += paid

    @rule(stops=st.booleans())
    def stop_or_refund(self, stops):
        if stops:
            self.run(self.task.stop(self.publisher))
        elif paid := self.attempt("refund", self.task.refund(self.publisher, self.pockets[-1])):
            self.refunded += paid
            assert self.run(self.task.status()).phase is Phase.ENDED

    @invariant()
    def the_books_balance(self):
        funds = self.run(self.task.funds())
        claimable = sum(self.run(self.task.account(t.address)).claimable for t in self.trainers)
        assert funds.escrow == ROUNDS * BUDGET
        assert funds.escrow == funds.paid + claimable + funds.refunded + funds.remaining
        assert (funds.paid, funds.refunded) == (self.claimed.total(), self.refunded)
        assert claimable == self.earned.total() - self.claimed.total()
        assert self.run(self.world.chain.balance(self.task.address)) == claimable + funds.remaining

    def teardown(self):
        """Whatever happened, everyone can get their money out without the committee."""
        self.wait(15 * 86400)
        self.stop_or_refund(stops=True)
        self.stop_or_refund(stops=False)
        for who in range(len(self.trainers)):
            self.claim(who)
        held = [self.run(self.world.chain.balance(pocket)) for pocket in self.pockets]
        assert held == [*(self.earned[who] for who in range(3)), self.refunded]
        assert sum(held) == ROUNDS * BUDGET


def check_books(open_url, examples):
    outcomes.clear()
    with asyncio.Runner() as runner:
        run, stack = runner.run, contextlib.AsyncExitStack()
        try:
            world = run(stack.enter_async_context(open_world(run(open_url(stack)))))
            (publisher,) = run(world.accounts(1, Role.PUBLISHER))
            trainers = run(world.accounts(3, Role.TRAINER))
            run_state_machine_as_test(
                lambda: Books(run, world, publisher, trainers),
                settings=settings(
                    max_examples=examples,
                    stateful_step_count=16,
                    deadline=None,
                    derandomize=True,
                    phases=[hypothesis.Phase.generate],  # Shrinking would take minutes.
                    suppress_health_check=list(HealthCheck),
                ),
            )
        finally:
            run(stack.aclose())
    assert all(outcomes[name] for name in ("upload", "settle", "claim", "refund")), outcomes


def test_the_books_balance_on_the_devnet():
    check_books(lambda stack: stack.enter_async_context(run_devnet()), examples=5)


def test_the_books_balance_on_anvil(tmp_path):
    with run_anvil(tmp_path) as url:
        check_books(lambda stack: asyncio.sleep(0, url), examples=12)
