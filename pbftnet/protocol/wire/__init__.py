"""The structures that are sent, stored and signed."""
