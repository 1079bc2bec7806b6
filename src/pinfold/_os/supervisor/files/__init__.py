"""Trapped calls that name a file."""
