"""The limit keys."""
