"""What a committee member does for learning tasks. Nothing here imports torch."""
