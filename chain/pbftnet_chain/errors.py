"""What can go wrong on the chain or in a model store."""

from pbftnet import PbftnetError


class ChainError(PbftnetError):
    """The base class for the chain's errors."""


class ChainUnavailable(ChainError):
    """The RPC address does not answer. It is worth trying again."""


class NotConfirmedYet(ChainUnavailable):
    """The contract is newer than the last confirmed block."""


class RpcError(ChainError):
    """The chain's node answered with an error."""


class Reverted(ChainError):
    """A contract refused the call, and nothing changed. `reason` is the contract's own text."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"the contract refused: {self.reason or 'it gave no reason'}."


class OutOfFunds(ChainError):
    """The account cannot pay for the transaction."""


class Unconfirmed(ChainError):
    """A transaction was sent but not confirmed in time. It may yet take effect."""


class StoreError(PbftnetError):
    """The model store does not work. This says nothing about any file."""


class FileUnavailable(StoreError):
    """Nobody supplied the file in time."""


class FileInvalid(StoreError):
    """The file is too large or does not match its CID."""
