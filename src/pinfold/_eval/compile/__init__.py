"""Before the source runs: what is refused, and where the guards go."""
