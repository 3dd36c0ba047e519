"""The measurement that benchmarks.speed passes to benchmarks.speed.device."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Job:
    """One contender's run. `images` and `epochs` shorten it. `start_time` is its command's wall-clock start."""

    model: str
    split: str
    data: str
    classes: Sequence[str] | None
    server: str = ""
    contender: str = "SALT"
    peer_address: str = ""
    measurements: Sequence[str] = ("throughput",)
    images: int | None = None
    epochs: int | None = None
    loss_rate: float = 0.0
    target: float = 0.91
    timeout_seconds: float = 3600.0
    start_time: float = 0.0
    adapter: str = ""
