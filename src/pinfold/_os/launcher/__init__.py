"""Runs unconfined, in the process that the user or the application started. Its input is trusted."""
