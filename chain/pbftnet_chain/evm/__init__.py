"""Talking to an Ethereum node."""
