"""Caches what devices upload once and then name by an ID. On a miss, the device sends it again."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

_ENTRY_OVERHEAD_BYTES = 4096  # the Python objects, so that the budget also bounds the number of tiny entries


class UploadCache(Generic[T]):
    """An LRU cache in which each owner sees only its own entries. Use it on the event loop.

    Args:
        capacity: The maximum total size, in bytes.
        owner_capacity: The maximum total size of one owner's entries.
        get_size: Returns the size of a value.

    Attributes:
        total_bytes: The total size of the entries.
    """

    def __init__(self, capacity: int, owner_capacity: int, get_size: Callable[[T], int]) -> None:
        self.total_bytes = 0
        self._capacity = capacity
        self._owner_capacity = owner_capacity
        self._get_size = get_size
        self._values: OrderedDict[tuple[str, bytes], T] = OrderedDict()  # least recently used first
        self._sizes_by_owner: dict[str, OrderedDict[bytes, int]] = {}  # in the same order

    def find_value(self, owner: str, upload_id: bytes) -> T | None:
        """Return the value, or None if `owner` has not uploaded it or it was evicted."""
        value = self._values.get((owner, upload_id))
        if value is not None:
            self._values.move_to_end((owner, upload_id))
            self._sizes_by_owner[owner].move_to_end(upload_id)
        return value

    def put(self, owner: str, upload_id: bytes, value: T) -> None:
        """Cache `value`. Beyond its own budget, an owner evicts only its own entries."""
        if (owner, upload_id) in self._values:
            self._remove_entry(owner, upload_id)
        self._values[owner, upload_id] = value
        sizes = self._sizes_by_owner.setdefault(owner, OrderedDict())
        sizes[upload_id] = self._get_size(value) + _ENTRY_OVERHEAD_BYTES
        self.total_bytes += sizes[upload_id]
        owner_bytes = sum(sizes.values())
        while owner_bytes > self._owner_capacity:
            owner_bytes -= self._remove_entry(owner, next(iter(sizes)))
        while self.total_bytes > self._capacity:
            self._remove_entry(*next(iter(self._values)))

    def evict_values(self, predicate: Callable[[T], bool]) -> None:
        """Remove every entry whose value satisfies `predicate`."""
        for key in [key for key, value in self._values.items() if predicate(value)]:
            self._remove_entry(*key)

    def _remove_entry(self, owner: str, upload_id: bytes) -> int:
        del self._values[owner, upload_id]
        size_bytes = self._sizes_by_owner[owner].pop(upload_id)
        if not self._sizes_by_owner[owner]:
            del self._sizes_by_owner[owner]
        self.total_bytes -= size_bytes
        return size_bytes
