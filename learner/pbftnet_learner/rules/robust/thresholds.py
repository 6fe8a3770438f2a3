"""Every number that the robust rule decides by. To change one is to make a new version of it."""

# Running means.
UPTAKE = 0.25
"""How much of a running mean is the latest round."""
FLAGGED_UPTAKE = 0.05
"""The same for a smoothed direction after a flag, so that a trainer who turns stays conspicuous."""
FORGET_AFTER_ROUNDS = 200

# Chance. Two random directions among n parameters have a cosine of about 1/√n.
SKETCH_ERROR = 0.02
FEW_PARAMETERS = 64
"""With fewer, honest updates can point the same way."""
CHANCES = 2.0
RECOIL_WEIGHT = 0.5
"""This many times what chance gives is no accident."""

# Gaps: distances between unit directions.
EQUAL_GAP = 1e-4
ALIKE_GAP = 0.04
DIVERSE_GAP = 0.2
"""Where the usual gap is under this, being alike means nothing."""
REPLAY_SHARE = 0.5
"""Of the usual gap to an update of the last round."""
COLLUDING_SHARE = 0.75
"""Of the usual gap to the second nearest update."""

# Cosines.
UNLEARNING = 0.05
CLEAR_RECOIL = 0.1
WRONG_RECOIL = 0.03
REAL_SHARE = 0.6
"""Of the usual recoil."""
REVERSAL = 0.15
ON_PATH = 0.06
NOISE_CHANCES = 1.5
LEAST_OVERLAP = 0.3
"""Of the usual overlap."""
OPPOSED_LAYERS = 0.15
"""Of an update's squared length."""

# The reference. The mean worth is 1.
RIDGE = 0.25
SOLVER_STEPS = 80
ENOUGH_FIT = 0.3
"""A fit that counts, however few parameters there are."""
USEFUL_WORTH = 0.45
LEAST_NOVELTY = 0.4
NO_WORTH = 0.25
MOST_WORTH = 2.0
BASE_INFLUENCE = 0.2
HARMFUL = 0.1
"""A cosine with the reference that is this far below zero speaks against an update."""
USELESS = 0.2
FAR_BEHIND = 0.3
FAINT = 0.1
PROBATION_ROUNDS = 3
LONGEST_PROBATION = 12
FULL_WORTH = 1.5

# Lengths, as multiples of the usual one.
CLIP = 1.5
ABSURD_LENGTH = 20.0
ABSURD_BUFFERS = 8.0
NEGLIGIBLE = 0.02
FULL_EFFORT = 0.5
REFERENCE_LENGTHS = 2.0
LIKE_LENGTHS = 3.0
MODEL_LENGTHS = 0.1

# Scores.
FULL_QUALITY = 0.7
"""Of the usual alignment and recoil."""
LEAST_QUALITY = 0.2
LEAST_SCORE = 0.1
"""For an update that passes. It is the default floor of a task."""
