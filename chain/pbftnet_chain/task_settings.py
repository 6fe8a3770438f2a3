"""What a publisher chooses for a task."""

import json
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    field_validator,
    model_validator,
)

from pbftnet_chain.stores.cid import join_cid, split_cid
from pbftnet_chain.units import ONE, parse_amount, to_fixed

MAX_TRAINERS = 256
MAX_ROUNDS = 10_000
MAX_WINDOW_S = 30 * 86400
MAX_ESCROW = 2**88 - 1
MAX_BID = 2**80 - 1
MAX_RULE_BYTES = 64
MAX_EXTRA_BYTES = 1024

Wei = Annotated[int, BeforeValidator(parse_amount), Field(ge=1)]
Score = Annotated[float, Field(ge=-1, le=1)]
Seconds = Annotated[int, Field(ge=1, le=MAX_WINDOW_S)]


class TaskTerms(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    rounds: Annotated[int, Field(ge=1, le=MAX_ROUNDS)]
    budget: Wei
    """For each round. The escrow is `rounds` times this."""
    bid_cap: Annotated[Wei, Field(le=MAX_BID)]
    first_roster: Annotated[int, Field(ge=1, le=MAX_TRAINERS)] = 3
    """The first round opens when this many trainers have joined."""
    upload_seconds: Seconds = 3600
    publish_seconds: Seconds = 1800
    score_floor: Score = 0.1
    """An update that scores less is not bought."""
    reputation_threshold: Score = 0.0
    """A newcomer's reputation is 0."""
    alpha: Annotated[float, Field(ge=0, le=1)] = 0.5
    """The weight of reputation with this publisher, against that with all others."""
    rule: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$", max_length=MAX_RULE_BYTES)] = "robust"
    extra: dict[str, JsonValue] = {}
    """Free settings for the trainers."""

    @property
    def escrow(self) -> int:
        return self.rounds * self.budget

    @field_validator("extra")
    @classmethod
    def _fits(cls, extra: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if len(_encode_extra(extra)) > MAX_EXTRA_BYTES:
            raise ValueError(f"it takes more than {MAX_EXTRA_BYTES} bytes as JSON, the limit")
        return extra

    @model_validator(mode="after")
    def _affordable(self) -> Self:
        if self.bid_cap > self.budget:
            raise ValueError("bid_cap is above the budget of a round")
        if self.escrow > MAX_ESCROW:
            raise ValueError("rounds × budget must be under 2^88 wei")
        return self


class TaskSettings(TaskTerms):
    initial_model: str
    """A CID."""

    def to_fields(self) -> tuple[object, ...]:
        return (
            self.rounds,
            self.budget,
            self.bid_cap,
            self.first_roster,
            self.upload_seconds,
            self.publish_seconds,
            to_fixed(self.score_floor),
            to_fixed(self.reputation_threshold),
            to_fixed(self.alpha),
            split_cid(self.initial_model),
            self.rule.encode(),
            _encode_extra(self.extra),
        )

    @classmethod
    def from_fields(cls, fields: tuple[Any, ...]) -> Self:
        """Never fails: the contract checked the numbers, and any bytes may stand in the rest."""
        rounds, budget, cap, roster, upload, publish, floor, threshold, alpha, *rest = fields
        model, rule, extra = rest
        return cls.model_construct(
            rounds=rounds,
            budget=budget,
            bid_cap=cap,
            first_roster=roster,
            upload_seconds=upload,
            publish_seconds=publish,
            score_floor=floor / ONE,
            reputation_threshold=threshold / ONE,
            alpha=alpha / ONE,
            initial_model=join_cid(*model),
            rule=rule.decode(errors="replace"),
            extra=_decode_extra(extra),
        )


def _encode_extra(extra: dict[str, JsonValue]) -> bytes:
    return json.dumps(extra, separators=(",", ":"), ensure_ascii=False, allow_nan=False).encode()


def _decode_extra(encoded: bytes) -> dict[str, JsonValue]:
    try:
        extra = json.loads(encoded)
    except ValueError, RecursionError:
        return {}
    return extra if isinstance(extra, dict) else {}
