"""The log and the snapshots of one node."""
