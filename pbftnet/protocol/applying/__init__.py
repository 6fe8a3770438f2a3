"""Executing decided batches in order, and saving and checking the state between them."""
