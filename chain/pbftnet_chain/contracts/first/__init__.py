"""The first contracts, of release 0.1.0: enough to read them, and to take money out of them."""
