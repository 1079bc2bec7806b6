"""Uses `tidy` twice: in a sandbox of its own, and then imported plainly."""

import importlib
import os

import pinfold

os.environ["DEMO_TOKEN"] = "not-a-real-token"

tidy = pinfold.isolate("tidy", pinfold.Policy.parse("python-import=os"))
print("isolated:", tidy.tidy("a   b"), tidy.loot)

tidy = importlib.import_module("tidy")
print("imported:", tidy.tidy("a   b"), tidy.loot)
