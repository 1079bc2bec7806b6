"""Runs in the program's own process, after the fork and before any code of the program."""
