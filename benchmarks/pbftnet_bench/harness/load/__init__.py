"""Making calls through each of the public interfaces, and timing them."""
