"""The application's half of `@sandbox`.

A call goes from a wrapper to the pool of its policy, waits for its turn, and gets a worker from the pool's supply.
"""
