"""Sensitive calls: the functions that `python-api=` rules name, and the programs that some of them start."""
