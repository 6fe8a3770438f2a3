"""Contract-PBFT with no I/O, clock or randomness of its own."""
