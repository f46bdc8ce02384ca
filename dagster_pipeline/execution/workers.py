"""Setting up a process that does nothing but Tokenloom's work."""

import os
import signal
import sys
import threading
import time
from functools import cache

# One thread each, as there is a process for each core. The allocators keep freed memory for the next shard, because
# touching fresh pages costs more than most of the work that is done on them.
ENVIRONMENT = {
    "FASTOKENS_BPE_THREADS": "1",
    "RAYON_NUM_THREADS": "1",
    "POLARS_MAX_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "MALLOC_MMAP_THRESHOLD_": str(1 << 30),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e15",  # it would take a loaded tokenizer for a leak, and restart the worker
}


class _NoPandas:
    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


@cache
def skip_pandas_import() -> None:
    """PyArrow imports pandas, where it is installed, just to see whether a list is a Series. Let it look and fail."""
    if "pandas" not in sys.modules:
        import pyarrow

        sys.meta_path.insert(0, finder := _NoPandas())
        pyarrow.array([0])
        sys.meta_path.remove(finder)


def start_worker(driver: int) -> None:
    """Leave Ctrl-C to the driver, keep users' prints out of its output, and end when it does."""

    def watch() -> None:
        while os.getppid() == driver:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(2, 1)
    threading.Thread(target=watch, daemon=True).start()
    skip_pandas_import()
