"""The half of `isolate` that is in the sandbox, with the package."""
