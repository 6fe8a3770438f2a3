"""What an application needs after its first day: types, timers, new keys and failing hosts."""

import asyncio
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Literal
from uuid import UUID

import msgspec
import pydantic
import pytest

import pbftnet
from tests.library.apps import Counter, until


@dataclass
class Pay:
    amount: Decimal
    op: Literal["pay"] = "pay"


class Refund(msgspec.Struct, tag="refund", tag_field="op"):
    amount: Decimal


class Note(pydantic.BaseModel):
    op: Literal["note"] = "note"
    values: tuple[datetime, date, UUID]


class Till(pbftnet.Application):
    def __init__(self):
        self.state = {"total": Decimal(0), "noted": None}

    def execute(self, request: Pay | Refund | Note, context):
        match request:
            case Pay(amount):
                self.state["total"] += amount
                context.emit({"paid": amount}, to=[context.client])
            case Refund(amount) if amount > self.state["total"]:
                raise pbftnet.Reject("too little")
            case Refund(amount):
                self.state["total"] -= amount
            case Note(values=values):
                self.state["noted"] = values
        return self.state["total"]

    def query(self, request, context):
        return self.state

    def snapshot(self):
        return self.state

    def restore(self, state):
        self.state = state


def test_a_unit_test_needs_no_committee():
    context = pbftnet.Context(client="acme")
    assert Till().execute(Pay(Decimal(5)), context) == 5
    assert context.emitted == [({"paid": 5}, ["acme"])]


async def test_requests_arrive_as_their_types_and_such_values_outlast_a_restart():
    noted = [datetime(2027, 1, 5, 19, 30, tzinfo=UTC), date(2027, 1, 5), UUID(int=7)]
    async with pbftnet.LocalCluster(Till, nodes=1) as cluster:
        submit = cluster.client.submit
        assert await submit(Pay(Decimal("9.90"))) == Decimal("9.90")
        assert await submit(Refund(Decimal("0.10"))) == Decimal("9.80")
        assert await submit({"op": "pay", "amount": "0.20"}) == 10
        await submit(Note(values=noted))
        with pytest.raises(pbftnet.Refused, match=r"request\.amount must be Decimal"):
            await submit({"op": "pay", "amount": "much"})
        await cluster.stop(0)
        await cluster.start(0)
        assert await cluster.client.query(None) == {"total": 10, "noted": noted}


async def test_events_tell_a_rejected_request_from_one_that_worked():
    async with pbftnet.LocalCluster(Till, nodes=1) as cluster:
        events = cluster.nodes[0].events(since=0)
        calls = map(cluster.client.submit, [Pay(Decimal(5)), Refund(Decimal(6))])
        await asyncio.gather(*calls, return_exceptions=True)
        paid, refused = (await anext(events)).requests
    assert (paid.reply, paid.error) == (5, None)
    assert (refused.error.type, refused.error.data) == ("Reject", "too little")


async def test_an_idempotency_key_belongs_to_the_name_and_outlasts_its_client_s_key():
    async with pbftnet.LocalCluster(Counter, nodes=1, clients=["acme", "bolt"]) as cluster:
        assert await cluster.clients["acme"].submit(5, idempotency_key="invoice") == 5
        new_key = pbftnet.Key.generate()
        change = pbftnet.Change(add_client=("acme", new_key.public_key), remove_client="acme")
        assert (await cluster.nodes[0].client.approve(change)).done
        async with pbftnet.connect(cluster.config, new_key) as acme:
            assert await acme.submit(5, idempotency_key="invoice") == 5
        assert await cluster.clients["bolt"].submit(5, idempotency_key="invoice") == 10


async def test_a_locked_database_stops_the_node_and_the_request_runs_once_it_is_back(tmp_path):
    def database():
        return closing(sqlite3.connect(tmp_path / "total.sqlite", timeout=0, autocommit=True))

    class Stored(pbftnet.Application):
        def execute(self, request, context):
            self.restore(self.snapshot() + request)
            return self.snapshot()

        def snapshot(self):
            with database() as db:
                return db.execute("PRAGMA user_version").fetchone()[0]

        def restore(self, state):
            with database() as db:
                db.execute(f"PRAGMA user_version = {state:d}")

    async with pbftnet.LocalCluster(Stored, nodes=1) as cluster:
        assert await cluster.client.submit(40) == 40
        with database() as other:
            other.execute("BEGIN IMMEDIATE")
            call = asyncio.create_task(cluster.client.submit(16))
            await until(lambda: not cluster.nodes)
        with pytest.raises(pbftnet.LocalFailure, match="database is locked"):
            await cluster.stop(0)
        await cluster.start(0)  # It runs both requests again, but not on top of the 40.
        assert await call == 56


async def test_a_state_may_have_an_attribute_named_version():
    class Document(pbftnet.Application):
        def __init__(self):
            self.version = 0

        def execute(self, request, context):
            self.version += 5
            return context.version

        def snapshot(self):
            return self.version

        def restore(self, state):
            self.version = state

    async with pbftnet.LocalCluster(Document, nodes=1) as cluster:
        assert [await cluster.client.submit(None) for _ in range(2)] == [1, 1]
        assert cluster.nodes[0].report().code_versions == (1, 1)
