from tests.chain.conftest import anvil, devnet, rpc, world

__all__ = ["anvil", "devnet", "rpc", "world"]
