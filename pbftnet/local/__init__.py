"""Committees on one host: in this process, or as its children."""
