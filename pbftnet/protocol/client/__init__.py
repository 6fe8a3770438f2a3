"""A client's side of the protocol."""
