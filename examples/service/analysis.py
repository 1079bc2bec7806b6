"""What a user, or a model on their behalf, might send: it sums up the table that was uploaded last."""

import os
from glob import glob

import matplotlib.pyplot as plt
import pandas as pd

name = max(glob("*.csv") + glob("*.xlsx"), key=os.path.getmtime)
table = pd.read_csv(name) if name.endswith(".csv") else pd.read_excel(name)
print(f"Read {len(table)} rows of {name}")

totals = table.groupby(table.columns[0]).sum(numeric_only=True)
totals.plot.bar(rot=0)
plt.savefig("chart.png")
totals.to_html("report.html")
