"""A throwaway Ethereum chain in this process: py-evm behind JSON-RPC."""

from pbftnet_chain.devnet.server import run_devnet

__all__ = ["run_devnet"]
