"""Addresses, amounts of money and fixed-point scores, as people write them and as contracts do."""

import re
from decimal import Decimal, localcontext
from functools import lru_cache

from eth_utils import is_checksum_address, is_checksum_formatted_address, to_checksum_address

from pbftnet import ConfigError

ONE = 10**9
"""A score or reputation of 1.0, in the contracts' fixed point."""
WEI_PER = {"wei": 1, "gwei": 10**9, "ether": 10**18, "eth": 10**18}
AMOUNT = re.compile(r"([0-9]{1,30}(?:\.[0-9]{1,30})?) *(wei|gwei|ether|eth)?", re.IGNORECASE)


def to_fixed(score: float) -> int:
    """Clamped to [−1, 1]."""
    return round(max(-1.0, min(1.0, score)) * ONE)


@lru_cache(maxsize=4096)
def parse_address(text: str) -> str:
    """The EIP-55 form, in which this package gives every address."""
    if not re.fullmatch(r"0x[0-9a-fA-F]{40}", text):
        raise ConfigError(f"{text[:8]!r}… is not an address: 0x and 40 hexadecimal digits.")
    if is_checksum_formatted_address(text) and not is_checksum_address(text):
        raise ConfigError(f"{text} fails its checksum, so it has a typing mistake. Copy it again.")
    return to_checksum_address(text)


def parse_amount(amount: object) -> int:
    """Wei from an integer, or from text such as "0.5 ether"."""
    match = AMOUNT.fullmatch(str(amount).strip())
    if match is None or isinstance(amount, float):
        raise ValueError('an amount is a whole number of wei, or text such as "0.5 ether"')
    with localcontext(prec=100):
        wei = Decimal(match[1]) * WEI_PER[(match[2] or "wei").lower()]
    if wei != int(wei):
        raise ValueError(f"{amount} is not a whole number of wei")
    return int(wei)


def format_amount(wei: int) -> str:
    """Exact, and readable by `parse_amount`."""
    unit = "ether" if wei >= 10**14 else "gwei" if wei >= 10**7 else "wei"
    with localcontext(prec=100):
        return f"{(Decimal(wei) / WEI_PER[unit]).normalize():f} {unit}"
