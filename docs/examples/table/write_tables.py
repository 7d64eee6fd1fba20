"""Writes made-up measurements of two kinds of bird, as train.csv and val.csv."""

import csv
import random
from pathlib import Path

MEANS = {"finch": (85, 22), "sparrow": (77, 28)}

random.seed(0)
for name, count in (("train.csv", 400), ("val.csv", 100)):
    with Path(name).open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["wing_mm", "mass_g", "kind"])
        for kind in random.choices(list(MEANS), k=count):
            writer.writerow([*(round(random.gauss(mean, 3), 1) for mean in MEANS[kind]), kind])
