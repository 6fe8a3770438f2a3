"""The committee file, and the keys beside it."""
