# pragma version 0.4.3
# pragma evm-version cancun
"""
@title A trainer or publisher that repeats its last call while it is being paid
"""

target: address
data: Bytes[2048]


@external
@payable
def forward(target: address, data: Bytes[2048]):
    self.target = target
    self.data = data
    raw_call(target, data, value=msg.value)


@external
@payable
def __default__():
    _: bool = raw_call(self.target, self.data, revert_on_failure=False)
