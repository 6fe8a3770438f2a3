"""The HTTP and JSON gateway that a client runs beside its own program."""
