"""From NumPy to Arrow, without the import of pandas that `pa.array` costs."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


def arrow_view(numbers: NDArray[Any]) -> pa.Array:
    """A flat array of integers or floats. Its memory is shared if it is contiguous."""
    buffer = pa.py_buffer(np.ascontiguousarray(numbers))
    return pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), len(numbers), [None, buffer])
