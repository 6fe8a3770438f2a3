"""What operators do: found a committee, change it, and look at it."""
