"""Packs the application's code and values for a worker. `guest/unpacking.py` is the other end.

shipper              pickles a function and its arguments, and says which globals a worker must have first
outline, effects     pick the top-level statements that define those globals
module_copy          has a worker run them, and compares the result with the application's values
suspects, settings   find the statements that could be behind a difference
"""
