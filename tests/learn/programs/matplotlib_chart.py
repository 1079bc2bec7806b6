"""Draw a chart. Matplotlib keeps a font cache in the home folder, and starts fc-list to fill it."""

import csv

import matplotlib.pyplot as plt
from PIL import Image

with open("data/sales.csv", newline="") as source:
    amounts = [int(row["amount"]) for row in csv.DictReader(source)]
plt.plot(amounts)
plt.title("Sales")
plt.savefig("out/chart.png", dpi=30)
print(Image.open("out/chart.png").size)
