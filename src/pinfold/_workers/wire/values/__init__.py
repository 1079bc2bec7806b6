"""The types beyond the built-in ones that can cross, and how each is taken apart and put together."""
