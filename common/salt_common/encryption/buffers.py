"""Reads arrays of a known size from a peer's bytes."""

import numpy as np
from numpy.typing import NDArray

from salt_common.errors import InputError


def read_array(name: str, content: bytes, dtype: np.dtype, count: int) -> NDArray:
    """Return a view of the field `name`. Raise InputError unless `content` has exactly `count` items of `dtype`."""
    if len(content) != count * dtype.itemsize:
        raise InputError(f"{name} has {len(content):,} bytes. Send {count * dtype.itemsize:,}.")
    return np.frombuffer(content, dtype)
