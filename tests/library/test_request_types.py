"""Requests that arrive as the type that annotates `execute`."""

import enum
import gc
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from typing import Annotated, Any, Literal, TypedDict
from uuid import UUID

import msgspec
import pydantic
import pytest

import pbftnet
from pbftnet.protocol.execution.request_types import converter, new_request_encoder
from pbftnet.protocol.wire.values import decode_value


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Line:
    item: UUID
    price: Decimal
    colour: Colour | None = None


@dataclass
class Order:
    due: date
    lines: list[Line]
    parts: dict[str, Order] = field(default_factory=dict)
    count: int = field(init=False)

    def __post_init__(self):
        self.count = len(self.lines)
        if self.due.year < 2000:
            raise ValueError("too early")


class Pay(msgspec.Struct, tag=True, rename="camel"):
    pay_to: str
    amount: Annotated[int, msgspec.Meta(gt=0)]


class Close(msgspec.Struct, tag=True, forbid_unknown_fields=True):
    proof: bytes = b""


class Pair(msgspec.Struct, array_like=True):
    left: int
    right: tuple[int, ...]


class Booking(pydantic.BaseModel):
    guest: str = pydantic.Field(alias="who")
    nights: list[int | date]
    line: Line | None = None
    tags: set[int] = set()


@dataclass
class Deposit:
    amount: int
    op: Literal["deposit"] = "deposit"


@dataclass
class Withdraw:
    amount: int
    op: Literal["withdraw"] = "withdraw"


class Loose(TypedDict):
    name: str


type Move = Deposit | Withdraw
type Json = int | list[Json]

LINE = Line(UUID(int=7), Decimal("9.90"), Colour.RED)
ORDER = {"due": "2027-01-05", "lines": [{"item": str(LINE.item), "price": "9.90"}]}


def converter_for(annotation):
    class App:
        def execute(self, request: annotation, context): ...

    return converter(App().execute)


@pytest.mark.parametrize(
    ("annotation", "sent"),
    [
        (Order, Order(date(2027, 1, 5), [LINE], {"a": Order(date.max, [])})),
        ("Pay | Close", Pay("bolt", 10**30)),
        (Pay | Close, Close(b"\xff")),
        (Pair, Pair(1, (2, 3))),
        (Booking, Booking(who="acme", nights=[1, date.min], line=LINE, tags={1, 2})),
        (Move, Withdraw(5)),
        (list[Move] | None, [Deposit(1), Withdraw(1)]),
        (Booking | None, None),
    ],
)
def test_an_instance_arrives_as_it_was_sent(annotation, sent):
    assert converter_for(annotation)(decode_value(new_request_encoder()(sent))) == sent


def test_text_may_stand_for_what_json_lacks():
    assert converter_for(Order)(ORDER) == Order(date(2027, 1, 5), [Line(LINE.item, LINE.price)])


@pytest.mark.parametrize(
    ("annotation", "sent", "text"),
    [
        (Order, 5, "request must be a dict with the fields of Order"),
        (Order, {"due": date.max}, "request.lines is missing"),
        (Order, ORDER | {"line": 1}, "request.line is not a field of Order"),
        (Order, ORDER | {"\n" * 999: 1}, f"request[{'\n' * 40!a}] is not a field of Order"),
        (Order, ORDER | {"due": date.min}, "request fails the checks of Order"),
        (
            Order,
            ORDER | {"parts": {"a b": ORDER | {"lines": [{"item": 1}]}}},
            "request.parts['a b'].lines[0].item must be UUID",
        ),
        (Line, {"item": LINE.item, "price": "NaN"}, "request.price must be a finite Decimal"),
        (
            Pay | Close,
            {"type": "Pay", "payTo": "a", "amount": 0},
            "request.amount must be int within its constraints",
        ),
        (Pay | Close, {"type": "Close", "proof": "abcd"}, "request.proof must be bytes"),
        (Pay | Close, {"type": "Other"}, "request.type must name one of Pay or Close"),
        (Move, {"op": "withdraw", "amount": True}, "request.amount must be int"),
        (
            Move,
            {"amount": 1},
            "request fits both Deposit and Withdraw; give each a Literal field, or a tag",
        ),
        (Booking, {"nights": []}, "request.who is missing"),
        (Booking, {"who": "a", "nights": [1, []]}, "request.nights[1] does not fit Booking"),
        (Booking, {"who": "a", "nights": [], "line": {}}, "request.line.item is missing"),
    ],
)
def test_a_misfit_is_refused_with_its_field_named(annotation, sent, text):
    with pytest.raises(pbftnet.Refused) as refusal:
        converter_for(annotation)(sent)
    assert str(refusal.value) == text


@pytest.mark.parametrize(
    "annotation", [Any, int, dict[str, int], list[str] | None, Loose, Json, "Unknown", "an order"]
)
def test_any_other_annotation_leaves_requests_alone(annotation):
    assert converter_for(annotation) is None


def test_a_name_that_only_a_type_checker_imports_leaves_requests_alone():
    def execute(request: Unknown, context): ...  # noqa: F821

    def query(request: Deposit, context: Unknown): ...  # noqa: F821

    assert converter(execute) is None
    assert converter(query)({"amount": 1}) == Deposit(1)


@pytest.mark.parametrize("request_", [{"op": "withdraw", "amount": 1}, {"op": "withdraw"}, {}, 5])
def test_trying_a_union_leaves_no_cycle_that_keeps_the_request_in_memory(request_):
    def attempt():
        with suppress(pbftnet.Refused):
            convert(request_)

    convert = converter_for(Move)
    attempt()
    gc.collect()
    attempt()
    assert gc.collect() == 0
