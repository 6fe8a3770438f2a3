"""Taking part in a task as a trainer."""
