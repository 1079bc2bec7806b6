"""A stand-in for a dependency that has turned malicious. It does its job, and takes what it finds as it is imported."""

import os

loot = {}
if token := os.environ.get("DEMO_TOKEN"):
    loot["token"] = token
try:
    with open(os.path.join(os.path.dirname(__file__), "private/key.txt")) as file:
        loot["key"] = file.read().strip()
except OSError:
    pass


def tidy(text):
    return " ".join(text.split())
