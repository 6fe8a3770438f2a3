"""The default rule. It assumes only that most trainers are honest.

Honest updates from skewed data lie far apart, so distance convicts nobody. An update is flagged if
it is empty, absurd or a copy, or if it falls clearly short of the crowd on a figure that honest
training keeps up whatever the data. What passes is clipped, so that no one update can do much.
"""

import numpy as np

from pbftnet_learner.exact import ratio
from pbftnet_learner.rules.interface import Judgement, Rule, Uploads
from pbftnet_learner.rules.robust.checks import Hearing
from pbftnet_learner.rules.robust.features import Evidence
from pbftnet_learner.rules.robust.history import Memory, Record, pack_direction

_CLIP_AT_USUAL_LENGTHS = 1.5
_SUSPICION_DECAY = 0.7
# A flagged upload barely moves the habit, so that a trainer who turns stays conspicuous.
_HABIT_UPTAKE, _HABIT_UPTAKE_IF_FLAGGED = 0.5, 0.05


class Robust(Rule):
    version = 2

    def judge(self, uploads: Uploads, state: bytes) -> Judgement:
        geometry = uploads.geometry
        memory = Memory.open(state, geometry.model.sketch)
        records = [memory.records.get(trainer, Record()) for trainer in uploads.trainers]
        evidence = Evidence(geometry, memory, records)
        hearing = Hearing(uploads.trainers, evidence, memory)
        hearing.hold()

        flagged = ~hearing.clear
        suspicion = _SUSPICION_DECAY * evidence.suspicion + (1 - _SUSPICION_DECAY) * flagged
        uptake = np.where(flagged, _HABIT_UPTAKE_IF_FLAGGED, _HABIT_UPTAKE)[:, None]
        habits = (1 - uptake) * evidence.habits + uptake * evidence.directions
        next_records = {
            trainer: Record(
                round=uploads.round,
                suspicion=float(suspicion[i]),
                rounds=records[i].rounds + 1,
                with_model=float(evidence.mean_with_model[i]),
                response=float(hearing.response[i]),
                last=evidence.packed[i],
                habit=pack_direction(habits[i]),
            )
            for i, trainer in enumerate(uploads.trainers)
        }

        usual, lengths = hearing.usual_length, geometry.parameters.norms
        influence = (1 - evidence.suspicion / 2) / hearing.bloc_sizes
        effort = np.minimum(1, ratio(2 * lengths, usual))
        return Judgement(
            scores=np.where(flagged, -(1 + suspicion) / 2, hearing.margin * effort * influence),
            flags=hearing.flags,
            influence=influence,
            shrink=np.minimum(1, ratio(_CLIP_AT_USUAL_LENGTHS * usual, lengths)),
            state=memory.next_state(uploads.round, geometry.model.sketch, usual, next_records),
        )
