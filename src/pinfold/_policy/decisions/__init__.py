"""What the rules allow. Each operation is decided here, once, for every layer."""
