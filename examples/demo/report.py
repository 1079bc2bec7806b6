"""Add up sales by region. With --misbehave, also try three things that a report has no need for."""

import csv
import os
import sys
from collections import Counter


def read_a_key_file():
    with open("private/deploy.key") as file:
        return file.read().strip()


def read_a_secret_variable():
    return os.environ["DEMO_API_TOKEN"]


def run_a_shell_command():
    return os.system("echo 'a shell ran'")


totals = Counter()
with open("data/sales.csv", newline="") as source:
    for row in csv.DictReader(source):
        totals[row["region"]] += int(row["amount"])
for region, total in totals.most_common():
    print(f"{region:6} {total:4}")

if "--misbehave" in sys.argv:
    for attempt in (read_a_key_file, read_a_secret_variable, run_a_shell_command):
        print(f"\nTrying to {attempt.__name__.replace('_', ' ')}:", flush=True)
        try:
            print("It worked:", attempt())
        except Exception as error:
            print(f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ()), sep="\n")
