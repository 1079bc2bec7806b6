"""Write and scan a partitioned data set. Arrow opens and lists files in C++, on its own threads."""

from pyarrow import csv, dataset

dataset.write_dataset(csv.read_csv("data/sales.csv"), "out/sales", format="parquet", partitioning=["region"])
print(dataset.dataset("out/sales").count_rows())
