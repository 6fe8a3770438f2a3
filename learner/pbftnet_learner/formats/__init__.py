"""The files that trainers, members and publishers exchange."""
