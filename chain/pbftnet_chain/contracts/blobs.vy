# pragma version 0.4.3
"""
@title Long constant data, kept as the code of a contract
@notice That costs 200 gas a byte, where storage costs 690.
"""

MAX_BYTES: constant(uint256) = 24_000
# Code that returns whatever follows it. So, written twice, it deploys a copy of itself and the data.
# PUSH1 11 CODESIZE SUB DUP1 PUSH1 11 PUSH0 CODECOPY PUSH0 RETURN
ECHO: constant(Bytes[11]) = x"600b380380600b5f395ff3"
