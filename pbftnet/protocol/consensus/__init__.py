"""Agreeing on the order of batches: PBFT itself."""
