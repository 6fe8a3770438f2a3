"""What a publisher chooses for a task."""

import hashlib
import json
from collections.abc import Sequence
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    field_validator,
    model_validator,
)

from pbftnet import ConfigError
from pbftnet_chain.stores.cid import join_cid, split_cid
from pbftnet_chain.units import ONE, format_amount, parse_address, parse_amount, to_fixed

MAX_TRAINERS = 256
MAX_ROUNDS = 10_000
MAX_WINDOW_S = 30 * 86400
MAX_ESCROW = 2**88 - 1
MAX_BID = 2**80 - 1
MAX_EXTRA_BYTES = 16384
WEIGHT_BITS = 64
USUAL_FIRST_ROSTER = 3
# What the default fee allows for.
USUAL_ROSTER = 32
PRICE_MARGIN = 2
LEAST_SETTLING_GAS = 125_000
RULE_VERSIONS = {"robust": 2, "fedavg": 1, "paper": 1}
"""The scoring rules of this release. A rule's version changes whenever its verdicts may."""


def _as_short_json(extra: dict[str, JsonValue]) -> dict[str, JsonValue]:
    if len(_to_json(extra)) > MAX_EXTRA_BYTES:
        raise ValueError(f"it takes more than {MAX_EXTRA_BYTES} bytes as JSON, the limit")
    return extra


Extra = Annotated[dict[str, JsonValue], AfterValidator(_as_short_json)]
Wei = Annotated[int, BeforeValidator(parse_amount), Field(ge=1)]
Score = Annotated[float, Field(ge=-1, le=1)]
Seconds = Annotated[int, Field(ge=1, le=MAX_WINDOW_S)]
Weight = Annotated[int, Field(ge=1, lt=2**WEIGHT_BITS)]


class TaskTerms(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    rounds: Annotated[int, Field(ge=1, le=MAX_ROUNDS)]
    budget: Wei
    """For each round."""
    fee: Wei | None = None
    """The most that members get back for a round's gas. Unset, it follows the price of gas."""
    bid_cap: Annotated[Wei, Field(le=MAX_BID)]
    first_roster: Annotated[int, Field(ge=1, le=MAX_TRAINERS)] = USUAL_FIRST_ROSTER
    """The first round opens when this many trainers have joined."""
    upload_seconds: Seconds = 3600
    publish_seconds: Seconds = 1800
    score_floor: Score = 0.1
    """An update that scores less is not bought."""
    reputation_threshold: Score = -0.25
    """A newcomer's reputation is 0. The default lets in a trainer who has missed a file."""
    alpha: Annotated[float, Field(ge=0, le=1)] = 0.5
    """The weight of reputation with this publisher, against that with all others."""
    rule: str = "robust"
    rule_version: int = RULE_VERSIONS["robust"]
    """That of this release's `rule`. Members who have another void the task's rounds."""
    trainers: Annotated[dict[str, Weight], Field(max_length=MAX_TRAINERS)] = {}
    """Who may join, each with a weight such as its number of examples. Empty: anyone admitted."""
    extra: Extra = {}
    """Free settings for the trainers."""

    @property
    def escrow(self) -> int:
        """Without the fees, as long as `fee` is unset. One is for keys and one for finishing."""
        return self.rounds * self.budget + (self.rounds + 2) * (self.fee or 0)

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        """The defaults that depend on another setting."""
        defaults = {
            "rule_version": RULE_VERSIONS.get(str(given.get("rule")), RULE_VERSIONS["robust"])
        }
        if isinstance(trainers := given.get("trainers"), dict) and trainers:
            defaults["first_roster"] = min(USUAL_FIRST_ROSTER, len(trainers))
        return defaults | given

    @field_validator("rule")
    @classmethod
    def _is_known(cls, rule: str) -> str:
        if rule not in RULE_VERSIONS:
            raise ValueError(f"the rules are {', '.join(map(json.dumps, RULE_VERSIONS))}")
        return rule

    @field_validator("trainers")
    @classmethod
    def _by_address(cls, trainers: dict[str, int]) -> dict[str, int]:
        if not trainers and not issubclass(cls, TaskSettings):
            # A file with an empty table meant to keep others out, and has lost its list.
            raise ValueError(
                "it lists nobody. Leave the table out to let any admitted trainer join"
            )
        try:
            weights = {parse_address(text): weight for text, weight in trainers.items()}
        except ConfigError as error:
            raise ValueError(str(error)) from None
        if len(weights) < len(trainers):
            raise ValueError("an address is listed twice")
        if any(int(address, 16) == 0 for address in weights):
            raise ValueError("the zero address is nobody's")
        return weights

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.bid_cap > self.budget:
            raise ValueError("bid_cap is above the budget of a round")
        if self.escrow > MAX_ESCROW:
            raise ValueError("rounds × budget must be under 2^88 wei")
        if self.trainers and self.first_roster > len(self.trainers):
            raise ValueError(
                "first_roster is above the number of [trainers], so no round would open"
            )
        if self.rule_version != (version := RULE_VERSIONS[self.rule]):
            raise ValueError(f"this release has version {version} of the rule {self.rule}")
        return self


class _Description(BaseModel):
    """The settings that the contract keeps without reading them."""

    model_config = ConfigDict(strict=True)

    rule: str = ""
    rule_version: int = 0
    extra: Extra = {}


class TaskSettings(TaskTerms):
    """A task's terms and its initial model."""

    initial_model: str
    """The CID of the file in the store, which `publish_task` seals."""
    plain_model: str = Field(default_factory=lambda valid: valid.get("initial_model"))
    """The CID of what that file opens to."""

    def identity(self, label: str = "") -> bytes:
        """The same whenever one task file is published, whatever the seal and the price of gas."""
        terms = self.model_dump(exclude={"initial_model", "fee"})
        return hashlib.sha256(json.dumps([terms, label], sort_keys=True).encode()).digest()

    def priced(self, gas_price: int, *, members: int) -> Self:
        """With a fee, if it has none, that lasts through a rise in the price of gas."""
        if self.fee is not None:
            if self.fee < (least := gas_price * LEAST_SETTLING_GAS):
                raise ConfigError(
                    f"a fee of {format_amount(self.fee)} would not pay for settling a round, which "
                    f"costs at least {format_amount(least)} just now. Raise it, or leave it out."
                )
            return self
        roster = len(self.trainers) or max(self.first_roster, USUAL_ROSTER)
        # In gas, a little above what the task contract repays.
        settling = 200_000 + 8_000 * roster + 7_000 * members
        key_posters = (members - 1) // 3 + 1
        keys = 80_000 * members + 56_000 * key_posters * roster
        finishing = 150_000 + 52_000 * roster
        gas = settling + (keys + finishing) // (self.rounds + 2)
        return self.model_copy(update={"fee": max(1, PRICE_MARGIN * gas_price * gas)})

    def to_fields(self) -> tuple[tuple[object, ...], list[int], bytes]:
        """The settings, trainers and description that `addTaskAddress` takes."""
        numbers = (
            self.rounds,
            self.budget,
            self.fee or 0,
            self.bid_cap,
            self.first_roster,
            self.upload_seconds,
            self.publish_seconds,
            to_fixed(self.score_floor),
            to_fixed(self.reputation_threshold),
            to_fixed(self.alpha),
            split_cid(self.initial_model),
            split_cid(self.plain_model),
        )
        trainers = (int(text, 16) << WEIGHT_BITS | weight for text, weight in self.trainers.items())
        description = {name: getattr(self, name) for name in _Description.model_fields}
        return numbers, sorted(trainers), _to_json(description)

    @classmethod
    def from_fields(cls, fields: tuple[Any, ...], trainers: Sequence[int], text: bytes) -> Self:
        """Never fails: the contract checked the numbers, and any bytes may stand in the text."""
        rounds, budget, fee, cap, roster, upload, publish, floor, threshold, alpha, *models = fields
        try:
            description = _Description.model_validate_json(text)
        except ValidationError:
            description = _Description()
        weights = (divmod(entry, 2**WEIGHT_BITS) for entry in trainers)
        return cls.model_construct(
            rounds=rounds,
            budget=budget,
            fee=fee,
            bid_cap=cap,
            first_roster=roster,
            upload_seconds=upload,
            publish_seconds=publish,
            score_floor=floor / ONE,
            reputation_threshold=threshold / ONE,
            alpha=alpha / ONE,
            trainers={parse_address(f"{number:#042x}"): weight for number, weight in weights},
            initial_model=join_cid(*models[0]),
            plain_model=join_cid(*models[1]),
            **dict(description),
        )


def _to_json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False, allow_nan=False).encode()
