"""A committee's history away from its nodes: backups, replay, and founding anew."""
