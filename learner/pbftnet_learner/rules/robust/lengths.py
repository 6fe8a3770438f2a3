"""How long an honest update can be, given the others' lengths and the listed weights."""

import numpy as np

from pbftnet_learner.exact import Floats, Mask, ratio
from pbftnet_learner.rules.interface import Uploads
from pbftnet_learner.rules.robust import thresholds
from pbftnet_learner.rules.robust.checks import Findings, findings
from pbftnet_learner.rules.robust.worth import Appraisal


class Lengths:
    """Each update's length, against what the updates in `clear` make usual for its trainer.

    With k times another's data, a trainer may take as many steps, or k times as many.
    """

    def __init__(self, uploads: Uploads, clear: Mask, appraisal: Appraisal) -> None:
        geometry, norms = uploads.geometry, uploads.geometry.parameters.norms
        clear = clear if clear.any() else ~clear
        more_data, last = uploads.sizes[:, None] / uploads.sizes[clear], int(clear.sum()) - 1
        # The two middle lengths, or with a reference the quartiles. If they are far apart, a
        # guess from outside decides between them.
        lower, guess = last // 2, thresholds.MODEL_LENGTHS * max(geometry.model.norm, 1)
        if appraisal.used and geometry.reference:
            lower, guess = last // 4, thresholds.REFERENCE_LENGTHS * geometry.reference.norm

        def usual(factors: Floats) -> Floats:
            ranked = np.sort(norms[clear] * factors, axis=1)
            short, long = ranked[:, lower], ranked[:, last - lower]
            agree = long <= thresholds.LIKE_LENGTHS * short
            return np.where(agree, long, np.clip(guess, short, long))

        self._of_shortest = ratio(norms, usual(np.minimum(more_data, 1)))
        self._of_longest = ratio(norms, usual(np.maximum(more_data, 1)))
        # Without both, the largest site cannot be told from a boosted update.
        informed = appraisal.used and uploads.listed is not None
        self._can_blame = informed & (norms > thresholds.ABSURD_LENGTH * guess)
        self.shrink: Floats = np.minimum(1, ratio(thresholds.CLIP, self._of_longest))
        self.effort: Floats = np.minimum(1, self._of_shortest / thresholds.FULL_EFFORT)
        self.negligible: Mask = self._of_shortest < thresholds.NEGLIGIBLE

    def absurd(self) -> Findings:
        too_long = self._can_blame & (self._of_longest > thresholds.ABSURD_LENGTH)
        reason = "it is {:.3g} times as long as is usual for its listed weight"
        return findings(too_long, reason, self._of_longest)
