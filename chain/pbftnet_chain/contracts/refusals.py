"""The texts with which the contracts refuse a call."""

from enum import StrEnum


class Refusal(StrEnum):
    """Every `Reverted.reason` that the contracts give."""

    # Deploying
    NO_BLUEPRINT = "no blueprint"
    GRACE_OUT_OF_RANGE = "grace out of range"
    NOT_CARRYING_OVER = "not carrying over"

    # The committee
    NO_MEMBERS = "no members"
    MEMBER_WITHOUT_ACCOUNT = "member without an account"
    SHARED_ACCOUNT = "members share an account"
    MEMBERS_OUT_OF_ORDER = "members out of order"
    WRONG_EPOCH = "wrong epoch"
    NOT_A_MEMBER = "not a member"
    MALFORMED_SIGNATURES = "malformed signatures"
    FOREIGN_SIGNATURE = "not a member's signature"
    REPEATED_SIGNATURE = "repeated signature"
    TOO_FEW_SIGNATURES = "too few signatures"
    UNKNOWN_ROLE = "unknown role"

    # Publishing
    NOT_A_PUBLISHER = "not an admitted publisher"
    ALREADY_PUBLISHED = "already published"
    TOO_MANY_TASKS = "too many open tasks"
    TOO_MANY_OWN_TASKS = "too many open tasks of this publisher"
    ROUNDS_OUT_OF_RANGE = "rounds out of range"
    WRONG_ESCROW = "the escrow must be the budgets and the fees"
    ESCROW_TOO_LARGE = "escrow too large"
    FEE_TOO_LOW = "the fee is below the price of gas"
    BID_CAP_OUT_OF_RANGE = "bid cap out of range"
    ROSTER_OUT_OF_RANGE = "roster out of range"
    WINDOW_TOO_SHORT = "window too short"
    WINDOW_TOO_LONG = "window too long"
    FLOOR_OUT_OF_RANGE = "score floor out of range"
    THRESHOLD_OUT_OF_RANGE = "threshold out of range"
    ALPHA_OUT_OF_RANGE = "alpha out of range"
    TRAINERS_OUT_OF_ORDER = "trainers out of order"
    ZERO_WEIGHT = "a weight of zero"
    NOT_A_CID = "not a CID"

    # Training
    NOT_A_TRAINER = "not an admitted trainer"
    NOT_LISTED = "not among the task's trainers"
    LOW_REPUTATION = "reputation below the threshold"
    NO_SEALING_KEY = "no sealing key"
    ALREADY_ENROLLED = "already enrolled"
    ALREADY_JOINED = "already joined"
    NO_ROUND_LEFT = "no round is left to join"
    ROSTER_FULL = "the roster is full"
    NOT_ON_THE_ROSTER = "not on the roster"
    NOT_ON_THIS_ROSTER = "not on this round's roster"
    ALREADY_UPLOADED = "already uploaded"
    UPLOADS_NOT_OPEN = "uploads for that round are not open"
    BID_OUT_OF_RANGE = "bid out of range"

    # Settling
    ALREADY_SETTLED = "already settled"
    ROUND_NOT_CLOSED = "that round has not closed"
    ROUND_NOT_SETTLED = "that round is not settled"
    AWARD_WITHOUT_UPLOAD = "an award without an upload"
    TWO_AWARDS = "two awards for one trainer"
    SCORE_OUT_OF_RANGE = "score out of range"
    UNKNOWN_FAULT = "unknown fault"
    PAYMENT_ABOVE_BID = "a payment above the bid"
    OVER_BUDGET = "over the budget"
    UNPAID_MODEL = "a new model without a payment"
    KEYS_POSTED = "keys already posted"
    TOO_MANY_KEYS = "more keys than readers"

    # Ending
    NOT_THE_PUBLISHER = "not the publisher"
    NOT_THE_META = "not the meta contract"
    NOT_A_TASK = "not a task"
    NOT_OVERDUE = "no round is overdue"
    TASK_ENDED = "the task has ended"
    TASK_NOT_ENDED = "the task has not ended"
    TASK_NOT_FINISHED = "the task is not finished"
    ALREADY_FINISHED = "already finished"
    NOTHING_TO_CLAIM = "nothing to claim"
    NOTHING_TO_REFUND = "nothing to refund"
    NO_RECIPIENT = "no recipient"
