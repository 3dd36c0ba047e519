"""Estimates a link's round-trip time and bandwidth separately, by timing echoes of random bytes of several sizes."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from salt_common.channel.bandwidth_model import compute_transfer_seconds
from salt_common.errors import SaltError
from salt_common.limits import MAX_ECHO_BYTES

log = logging.getLogger(__name__)

Echo = Callable[[int], tuple[int, float]]
"""Echoes a payload of the given size, and returns the bytes transferred in both directions and the seconds taken."""

TOLERANCE = 0.1
MIN_TRANSFER_SECONDS = 0.04  # a shorter transfer is dominated by scheduling delays and by a shaper's burst allowance

_BASE_PAYLOAD_BYTES = 16
_FIRST_PAYLOAD_BYTES = 1024
_ROUND_COUNT = 5
_MAX_BOUND_RATIO = 3
_MIN_TRANSFER_ROUND_TRIPS = 2
# Bytes for each byte of the largest payload: both directions of a doubling search, of its retries, and of the rounds.
_TRAFFIC_FACTOR = 2 * (2 + 2 + _ROUND_COUNT * 1.25)


@dataclass(frozen=True)
class LinkEstimate:
    """The measured delay and bandwidth of a link.

    Attributes:
        round_trip_seconds: The duration of the fastest small echo.
        mbps: The bandwidth, or None if its bounds are far apart.
        min_mbps: Its lower bound.
        max_mbps: Its upper bound, or None if the timings set none.
        transfer_bytes: How many more bytes the largest echo transferred than the smallest.
    """

    round_trip_seconds: float
    mbps: float | None
    min_mbps: float
    max_mbps: float | None
    transfer_bytes: int

    def compare_bandwidth(self, model_mbps: float) -> bool | None:
        """Return whether the link is within TOLERANCE of `model_mbps`, or None if the timings do not decide it."""
        lower_limit = model_mbps / (1 + TOLERANCE)
        upper_limit = model_mbps / (1 - TOLERANCE)
        modeled_seconds = compute_transfer_seconds(self.transfer_bytes, model_mbps)
        if self.min_mbps > upper_limit and modeled_seconds >= MIN_TRANSFER_SECONDS:
            return False
        if self.mbps is None or self.max_mbps is None:
            return None
        measured_seconds = compute_transfer_seconds(self.transfer_bytes, self.mbps)
        if measured_seconds < _get_min_transfer_seconds(self.round_trip_seconds):
            return None
        if self.max_mbps < lower_limit or self.min_mbps > upper_limit:
            return False
        return True if lower_limit <= self.min_mbps and self.max_mbps <= upper_limit else None


def probe_link(echo: Echo, byte_budget: float, target_seconds: float) -> tuple[LinkEstimate | None, int]:
    """Time echoes of three sizes.

    Args:
        echo: Makes one call.
        byte_budget: The traffic that the probe may cause. The smallest probe, of about 21 kB, is always made.
        target_seconds: The payload doubles until its transfer takes this long, or until it reaches the budget.

    Returns:
        The estimate, or None if a call failed, and the bytes transferred.
    """
    byte_counts = []

    def run_echo(size: int) -> tuple[int, float]:
        byte_count, seconds = echo(size)
        byte_counts.append(byte_count)
        return byte_count, seconds

    try:
        size = _find_payload_size(run_echo, min(byte_budget / _TRAFFIC_FACTOR, MAX_ECHO_BYTES), target_seconds)
        # Sizes alternate, so that a period of contention affects all of them.
        rounds = [list(map(run_echo, (_BASE_PAYLOAD_BYTES, size // 4, size))) for _ in range(_ROUND_COUNT)]
    except SaltError as error:
        log.info("The link could not be measured: %s", error)
        return None, sum(byte_counts)
    timings = {echoes[0][0]: [seconds for _, seconds in echoes] for echoes in zip(*rounds, strict=True)}
    return estimate_link(timings), sum(byte_counts)


def estimate_link(timings: Mapping[int, Sequence[float]]) -> LinkEstimate:
    """Fit seconds = round trip + bytes / bandwidth to `timings`, which maps byte counts to repeated durations.

    Contention only adds time, so the estimate uses each size's minimum. The bounds cover the slopes from every smaller
    size to the largest, at any duration from a size's minimum to its median.
    """
    *smaller_sizes, largest_size = sorted(timings)
    longest = timings[largest_size]

    def compute_mbps(size: int, seconds: float) -> float | None:
        return compute_transfer_seconds(largest_size - size, 1.0) / seconds if seconds > 0 else None

    lower_bounds = [compute_mbps(size, median(longest) - min(timings[size])) for size in smaller_sizes]
    upper_bounds = [compute_mbps(size, min(longest) - median(timings[size])) for size in smaller_sizes]
    base_size = smaller_sizes[0]
    round_trip_seconds = min(timings[base_size])
    min_mbps = min(filter(None, lower_bounds), default=0.0)
    max_mbps = max(filter(None, upper_bounds)) if all(upper_bounds) else None
    is_bounded = max_mbps is not None and max_mbps <= _MAX_BOUND_RATIO * min_mbps
    return LinkEstimate(
        round_trip_seconds=round_trip_seconds,
        mbps=compute_mbps(base_size, min(longest) - round_trip_seconds) if is_bounded else None,
        min_mbps=min_mbps,
        max_mbps=max_mbps,
        transfer_bytes=largest_size - base_size,
    )


def _find_payload_size(echo: Echo, max_size: float, target_seconds: float) -> int:
    round_trip_seconds = min(echo(_BASE_PAYLOAD_BYTES)[1] for _ in range(3))
    threshold = round_trip_seconds + max(target_seconds, 1.25 * _get_min_transfer_seconds(round_trip_seconds))
    size = _FIRST_PAYLOAD_BYTES
    # A slow echo is repeated, since the first may have met a busy CPU or a small congestion window.
    while 2 * size <= max_size and any(echo(size)[1] < threshold for _ in range(2)):
        size *= 2
    return size


def _get_min_transfer_seconds(round_trip_seconds: float) -> float:
    return max(MIN_TRANSFER_SECONDS, _MIN_TRANSFER_ROUND_TRIPS * round_trip_seconds)
