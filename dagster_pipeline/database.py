"""The one place that opens DuckDB."""

import contextlib
import tempfile
from collections.abc import Iterator

import duckdb

MEMORY_LIMIT = "1GB"


@contextlib.contextmanager
def connect(memory_limit: str = MEMORY_LIMIT) -> Iterator[duckdb.DuckDBPyConnection]:
    """A quiet in-memory database. Past `memory_limit` it spills to a temporary folder, which is removed on exit."""
    with tempfile.TemporaryDirectory(prefix="tokenloom-duckdb-") as spill:
        config: dict[str, str | bool | int | float | list[str]] = {
            "memory_limit": memory_limit,
            "temp_directory": spill,
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
        }
        with duckdb.connect(config=config) as connection:
            connection.execute("SET enable_progress_bar = false")
            yield connection
