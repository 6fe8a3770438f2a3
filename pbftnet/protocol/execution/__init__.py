"""What happens to a batch once its place is decided."""
