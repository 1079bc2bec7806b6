"""Trapped calls on sockets, and name lookups."""
