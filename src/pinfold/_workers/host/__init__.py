"""Runs in the application. Whatever it reads from a sandbox is hostile."""
