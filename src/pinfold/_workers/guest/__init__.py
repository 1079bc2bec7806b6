"""Runs inside the sandbox, and is untrusted."""
