"""Token buckets, which limit the rate of calls and of log lines."""

import threading
import time


class RateLimiter:
    """A thread-safe token bucket for each key.

    Args:
        rate: The number of tokens that a bucket gains per second.
        burst: The capacity of a bucket.
    """

    def __init__(self, rate: float, burst: float) -> None:
        self._interval_seconds = 1 / rate
        self._burst_seconds = (burst - 1) / rate
        self._refill_times: dict[str, float] = {}  # when each bucket is full again
        self._lock = threading.Lock()

    def try_acquire(self, key: str = "") -> bool:
        """Remove a token from the bucket of `key`, and return whether it had one."""
        now = time.monotonic()
        with self._lock:
            refill_time = max(self._refill_times.get(key, now), now)
            if refill_time - now > self._burst_seconds:
                return False
            self._refill_times[key] = refill_time + self._interval_seconds
            return True

    def get_wait_seconds(self, key: str) -> float:
        """Return the time until `try_acquire(key)` succeeds."""
        return max(self._refill_times.get(key, 0.0) - self._burst_seconds - time.monotonic(), 0.0)

    def evict_expired(self) -> None:
        """Delete the full buckets, which are equivalent to new ones."""
        now = time.monotonic()
        with self._lock:
            self._refill_times = {key: refill for key, refill in self._refill_times.items() if refill > now}
