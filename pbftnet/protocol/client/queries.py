"""A client's side of a read: a quorum's equal answers, or else the query is ordered."""

from dataclasses import dataclass, field
from hmac import compare_digest

from pbftnet.protocol.client.call_queue import Calls
from pbftnet.protocol.wire.committee import Committee
from pbftnet.protocol.wire.messages import Answer, Query, Results, answer_voucher


@dataclass(slots=True)
class Asked:
    calls: Calls
    query: Query
    give_up_at: float
    answers: dict[int, Results] = field(default_factory=dict)

    def count(self, member: int, answer: Answer, keys: dict[int, bytes]) -> int:
        """Take an answer, and its vouchers. Returns how many members have given that one."""
        results = self.answers[member] = answer.results
        for id, voucher in answer.vouchers:
            key = keys.get(id)
            if key and compare_digest(
                voucher, answer_voucher(key, self.query, answer.epoch, results)
            ):
                self.answers[id] = results
        return list(self.answers.values()).count(results)

    def is_hopeless(self, connected: set[int], committee: Committee) -> bool:
        answers = list(self.answers.values())
        most = max(map(answers.count, answers))
        return most + len(connected - self.answers.keys()) < committee.quorum
