"""Caches expensive arrays on disk, so that memory use does not grow with the data set."""

import contextlib
import math
import os
import shutil
import tempfile
import threading
from collections.abc import Callable
from typing import IO

import numpy as np
from numpy.typing import DTypeLike, NDArray

from salt_common.utils.paths import get_cache_root
from salt_common.utils.typing import Indices

MAX_CACHE_BYTES = 4 << 30


class DiskCache:
    """Arrays of one shape by integer key, in an unnamed temporary file, so that no later run can read a stale entry.

    Entries that do not fit are recomputed on each access, as are all entries if the cache directory is not writable.

    Args:
        shape: The shape of one entry.
        dtype: The element type of an entry.
        capacity: The maximum file size in bytes. A quarter of the free disk space is also a limit.
    """

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike, capacity: int = MAX_CACHE_BYTES) -> None:
        self._shape = shape
        self._dtype = np.dtype(dtype)
        self._entry_bytes = math.prod(shape) * self._dtype.itemsize
        self._capacity_bytes = 0
        self._file: IO[bytes] | None = None
        # Not get_cache_directory(): its substitute is in the system's temporary directory, which is often in memory.
        directory = get_cache_root() / "scratch"
        with contextlib.suppress(OSError):
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._capacity_bytes = min(capacity, shutil.disk_usage(directory).free // 4)
            self._file = tempfile.TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115
        self._offset_by_key: dict[int, int] = {}
        self._lock = threading.Lock()

    def get(self, keys: Indices, compute_entries: Callable[[Indices], NDArray]) -> NDArray:
        """Return the entries of `keys`. The missing ones come from one call of `compute_entries`, and are stored."""
        entries = np.empty((len(keys), *self._shape), self._dtype)
        missing_indices = []
        for index, key in enumerate(keys.tolist()):
            offset = self._offset_by_key.get(key)
            if offset is None or self._file is None:
                missing_indices.append(index)
            else:
                os.preadv(self._file.fileno(), [entries[index].data], offset)
        if missing_indices:
            computed_entries = compute_entries(keys[missing_indices])
            entries[missing_indices] = computed_entries
            self.put(keys[missing_indices], computed_entries)
        return entries

    def put(self, keys: Indices, entries: NDArray) -> None:
        """Store as many of `entries` as fit, under their `keys`."""
        if self._file is None:
            return
        with self._lock, contextlib.suppress(OSError):  # a full disk only makes the cache smaller
            file_bytes = self._file.seek(0, os.SEEK_END)
            entry_count = min(len(keys), max(self._capacity_bytes - file_bytes, 0) // self._entry_bytes)
            if entry_count:
                written_bytes = self._file.write(np.ascontiguousarray(entries[:entry_count], self._dtype).data)
                offsets = range(file_bytes, file_bytes + written_bytes - self._entry_bytes + 1, self._entry_bytes)
                self._offset_by_key.update(zip(keys.tolist(), offsets, strict=False))

    def close(self) -> None:
        """Close the file, which frees its disk space."""
        if self._file is not None:
            self._file.close()
