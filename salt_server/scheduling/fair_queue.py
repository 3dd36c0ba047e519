"""A blocking queue that serves its models round-robin, and likewise the clients of each model."""

import threading
from collections import OrderedDict, deque
from typing import Generic, TypeVar

T = TypeVar("T")


class FairQueue(Generic[T]):
    """A thread-safe queue in which neither a model's nor a client's turn depends on how many items it has queued."""

    def __init__(self) -> None:
        self._clients_by_model: OrderedDict[str, OrderedDict[str, deque[tuple[T, int]]]] = OrderedDict()
        self._item_count = 0
        self._is_closed = False
        self._lock = threading.Lock()
        self._has_items = threading.Condition(self._lock)
        self._has_full_batch = threading.Condition(self._lock)

    def put(self, client_id: str, item: T, model: str = "", max_batch_size: int = 1) -> None:
        """Append `item` to those that its client has for `model`. `max_batch_size` limits a batch that it starts."""
        with self._lock:
            items = self._clients_by_model.setdefault(model, OrderedDict()).setdefault(client_id, deque())
            items.append((item, max_batch_size))
            self._item_count += 1
            self._has_items.notify()
            if self._item_count >= max_batch_size:
                self._has_full_batch.notify()

    def get_batch(self, *, wait_until_full: bool = False) -> list[T]:
        """Remove and return the next items. Block while there are none, or with `wait_until_full` no full batch.

        Returns:
            A list whose length is a power of two or 1.5 times one, since each new batch size costs the time and memory
            of new kernels. It is empty once the queue is closed and drained.
        """
        with self._lock:
            if wait_until_full:
                self._has_full_batch.wait_for(lambda: self._is_closed or self._item_count >= self._get_max_batch_size())
            else:
                self._has_items.wait_for(lambda: self._is_closed or self._item_count)
            batch_size = min(self._item_count, self._get_max_batch_size())
            dropped_bit_count = max(batch_size.bit_length() - 2, 0)
            batch_size = batch_size >> dropped_bit_count << dropped_bit_count
            self._item_count -= batch_size
            return [self._pop_next_item() for _ in range(batch_size)]

    def close(self) -> None:
        """Make `get_batch` return an empty list instead of blocking."""
        with self._lock:
            self._is_closed = True
            self._has_items.notify_all()
            self._has_full_batch.notify_all()

    def _get_max_batch_size(self) -> int:
        for items_by_client in self._clients_by_model.values():
            return next(iter(items_by_client.values()))[0][1]
        return 1

    def _pop_next_item(self) -> T:
        model, items_by_client = self._clients_by_model.popitem(last=False)
        client_id, items = items_by_client.popitem(last=False)
        if len(items) > 1:
            items_by_client[client_id] = items
        if items_by_client:
            self._clients_by_model[model] = items_by_client
        return items.popleft()[0]
