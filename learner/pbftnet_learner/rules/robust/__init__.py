"""The default scoring rule."""
