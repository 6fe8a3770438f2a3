# pragma version 0.4.3
"""
@title What the meta and task contracts have in common
"""

# Scores and reputations are fixed point: ONE stands for 1.0.
ONE: constant(int256) = 10**9
MAX_MEMBERS: constant(uint256) = 64
SIGNATURE_BYTES: constant(uint256) = 65
MAX_SIGNATURES_BYTES: constant(uint256) = MAX_MEMBERS * SIGNATURE_BYTES
MAX_TRAINERS: constant(uint256) = 256
# Lists without a limit are read this many items at a time.
PAGE: constant(uint256) = 128
# Scores add up in hundredths of a round.
WHOLE_ROUND: constant(uint256) = 100

RAW: constant(uint8) = 85
DAG_PB: constant(uint8) = 112


# A CIDv1 with a SHA-256 digest. Unlike text, it cannot be malformed.
struct Cid:
    codec: uint8
    digest: bytes32


struct Settings:
    rounds: uint256
    budget: uint256
    # The most that members get back for their gas in a round.
    fee: uint256
    bidCap: uint256
    firstRoster: uint256
    uploadSeconds: uint256
    publishSeconds: uint256
    scoreFloor: int256
    reputationThreshold: int256
    alpha: int256
    initialModel: Cid
    plainModel: Cid


struct Reputation:
    direct: int256
    indirect: int256
    combined: int256


# A trainer's scores in one task: two sums in hundredths of a round, and a number of rounds.
struct Result:
    trainer: address
    gained: uint256
    lost: uint256
    faults: uint256


struct Outcome:
    ended: bool
    scoredRounds: uint256
    scoredTrainers: uint256
    participants: uint256


@internal
@pure
def _is_cid(cid: Cid) -> bool:
    return cid.codec == RAW or cid.codec == DAG_PB


@internal
@view
def _typed_digest(structHash: bytes32) -> bytes32:
    """
    @dev EIP-712. The domain binds a signature to this chain and this contract.
    """
    domain: bytes32 = keccak256(
        abi_encode(
            keccak256("EIP712Domain(string name,string version,uint256 chainId,address verifyingContract)"),
            keccak256("pbftnet"),
            keccak256("1"),
            chain.id,
            self,
        )
    )
    return keccak256(concat(b"\x19\x01", domain, structHash))
