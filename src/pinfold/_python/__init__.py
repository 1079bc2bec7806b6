"""The Python layer. It runs inside the sandbox, so nothing outside relies on it."""
