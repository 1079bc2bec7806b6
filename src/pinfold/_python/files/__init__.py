"""The file guard. Read `guard` first."""
