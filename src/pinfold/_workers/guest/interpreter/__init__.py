"""The half of `Interpreter` that is in the sandbox."""
