"""The file that a settlement names: the verdict, and what it was reached from."""

from typing import Literal

import msgspec

import pbftnet_chain
from pbftnet_chain import Award, Fault, ModelStore
from pbftnet_learner.formats.container import BadFile
from pbftnet_learner.verdict import ONE, Outcome, Verdict

CHAIN_UNITS = pbftnet_chain.ONE // ONE
"""How many of the contracts' fixed-point units make one of a verdict's."""
WITHHELD = "the file was not published in time"
UNOPENED = "no member was given the file's key"
OUTDATED = "the file is sealed for members who have left"

# Whether these befall a file depends on the publisher's `publish_seconds` too.
_UNSEEN = (WITHHELD, UNOPENED)
_MAX_BYTES = 1 << 20


class VerdictFile(msgspec.Struct, frozen=True):
    task: str
    base: str
    """The CID of the model that the round started from."""
    updates: dict[str, str]
    """Each uploader's CID."""
    previous: str | None
    """The CID of the verdict file before this one."""
    verdict: Verdict
    memory: str | None = None
    """The CID of what the rule remembers for the next round."""
    void: str | None = None
    """Why nobody could be scored."""
    reference: str | None = None
    """The CID of the publisher's update."""
    excused: dict[str, str] = {}
    """Why a trainer's update, or the "reference", was left out at nobody's cost."""
    format: Literal[1] = 1

    def to_bytes(self) -> bytes:
        return msgspec.json.encode(self, order="sorted")

    @staticmethod
    async def fetch(
        store: ModelStore, cid: str, *, timeout: float = 60, pin: bool = False
    ) -> VerdictFile:
        data = await store.get(cid, max_bytes=_MAX_BYTES, timeout=timeout, pin=pin)
        try:
            return msgspec.json.decode(data, type=VerdictFile)
        except msgspec.DecodeError:
            raise BadFile(f"the verdict {cid} is not in a format that this pbftnet reads") from None

    def outcome(self, trainer: str) -> Outcome | None:
        """None for a trainer who did not upload."""
        verdict = self.verdict
        if trainer not in self.updates:
            return None
        if reason := self.void or self.excused.get(trainer):
            return Outcome(verdict.round, None, 0, False, reason)
        return verdict.outcome(trainer)

    def awards(self) -> list[Award]:
        verdict = self.verdict
        faults = {
            trainer: Fault.WITHHELD if verdict.flags[trainer] in _UNSEEN else Fault.PROVEN
            for trainer in verdict.refused
        }
        return [
            Award(
                trainer,
                score * CHAIN_UNITS,
                verdict.payments.get(trainer, 0),
                faults.get(trainer, Fault.NONE),
            )
            for trainer, score in sorted(verdict.scores.items())
        ]
