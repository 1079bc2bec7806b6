"""Keeps a refusal in one thread or process from leaving the others waiting for ever."""
