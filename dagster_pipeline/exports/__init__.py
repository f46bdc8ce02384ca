"""The files that trainers read: Parquet rows made from examples, and the other formats made from those."""
