"""Accumulates the time and the bytes of calls to the tail."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass
class CallMetrics:
    """The cost of one call, or of several.

    Attributes:
        seconds: The time spent in each stage, by name. No interval counts toward two stages.
        bytes_up: The bytes sent to the server.
        bytes_down: The bytes received from the server.
    """

    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    bytes_up: int = 0
    bytes_down: int = 0

    @contextmanager
    def time_stage(self, name: str) -> Iterator[None]:
        """Add the block's duration to the stage `name`, excluding the time that nested stages record."""
        start_time = time.perf_counter()
        initial_seconds = self.total_seconds
        try:
            yield
        finally:
            nested_seconds = self.total_seconds - initial_seconds
            self.seconds[name] += time.perf_counter() - start_time - nested_seconds

    @property
    def total_seconds(self) -> float:
        """The sum of all stages' times."""
        return sum(self.seconds.values())
