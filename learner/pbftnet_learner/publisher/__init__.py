"""A publisher's part in a task: publishing it, and guiding its rounds."""
