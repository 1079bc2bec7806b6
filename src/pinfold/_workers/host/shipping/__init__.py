"""Packs the application's code and values for a worker. `guest/unpacking.py` is the other end."""
