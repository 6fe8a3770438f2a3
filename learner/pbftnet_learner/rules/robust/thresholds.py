"""The numbers that the robust rule decides by. To change one is to make a new version of it."""

# Memory.
UPTAKE = 0.18  # The latest round's part in a running mean.
FLAGGED_UPTAKE = 0.05  # In a smoothed direction after a flag, so that a turn stays conspicuous.
FORGET_AFTER_ROUNDS = 200

# Chance. Two random directions among n parameters have a cosine of about 1/√n.
CHANCES = 2.0  # Every threshold on a cosine allows for this many times that.
SKETCH_ERROR = 0.02
FEW_PARAMETERS = 64

# Gaps: distances between unit directions.
EQUAL_GAP = 1e-4  # What rounding to int16 can leave between a file and its copy.
ALIKE_GAP = 0.04
DIVERSE_GAP = 0.2  # Where the usual gap is under this, being alike means nothing.
REPLAY_SHARE = 0.5  # Of the usual gap to an update of the last round.
COLLUDING_SHARE = 0.75  # Of the usual gap to the second nearest update.
LOOSELY_COLLUDING_SHARE = 0.85  # To the fourth nearest, or among those in a group last time.

# The checks. All are cosines, unless they are shares.
UNLEARNING = 0.05
RECOIL_WEIGHT = 0.5  # How far recoil makes up for a lack of alignment.
CLEAR_RECOIL = 0.1
WRONG_RECOIL = 0.03
REAL_SHARE = 0.6  # Of the usual recoil.
REVERSAL = 0.15
OPPOSED_LAYERS = 0.15  # Of an update's squared length.
ON_PATH = 0.06  # With the model's path. Less than this is lost in the sketches' error.
NOISE_CHANCES = 1.5  # Noise overlaps with others by less than this many times chance.
LEAST_OVERLAP = 0.3  # Of the usual overlap.

# The reference. The mean worth is 1.
RIDGE = 0.25
SOLVER_STEPS = 80
ENOUGH_FIT = 0.3  # A cosine with the best mix that counts, however few parameters there are.
NO_WORTH, USEFUL_WORTH, FULL_WORTH, MOST_WORTH = 0.25, 0.45, 1.5, 2.0
BASE_INFLUENCE = 0.2  # What an update of no worth keeps, if it is bought at all.
HARMFUL, USELESS = 0.1, 0.2  # Cosines below zero: in one round, and of late.
FAR_BEHIND, FAINT = 0.3, 0.2  # Also useless: this far under the usual cosine, and this share of it.
FAIR_AGREEMENT = 0.25  # Of the usual cosine.
GOOD_RECORD = 0.25  # A sum of cosines, each times the usual one.
OWN_OVERLAP = 0.08  # With other updates, once their consensus is left out.
LEAST_NOVELTY = 0.4  # Of the usual cosine.
PROBATION_ROUNDS, LONGEST_PROBATION = 3, 12  # For each offence so far, and at most.

# Lengths, as multiples of the usual one.
NEGLIGIBLE, FULL_EFFORT, CLIP = 0.02, 0.5, 1.5
ABSURD_LENGTH, ABSURD_BUFFERS = 20.0, 8.0
LIKE_LENGTHS = 3.0  # Two lengths within this factor agree on what is usual.
REFERENCE_LENGTHS, MODEL_LENGTHS = 2.0, 0.1  # The guess at a usual length, where they do not.

# Scores.
LEAST_QUALITY, FULL_QUALITY = 0.2, 0.7  # The second is a share of the usual alignment.
CLEAR_ALIGNMENT = 0.02  # A sum of the usual one's squares. With less, quality is unknown.
LEAST_SCORE = 0.1  # For an update that passes. It is a task's default floor.
