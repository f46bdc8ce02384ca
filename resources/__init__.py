"""Dagster resources: the run's settings, its tokenizer, its store and DuckDB."""
