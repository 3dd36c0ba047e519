"""The paper's model of a link: transfer time is size divided by bandwidth. Bandwidths are in Mbit/s."""

import math
from collections.abc import Sequence

PAPER_BANDWIDTH = 80.0


def compute_transfer_seconds(byte_count: float, bandwidth: float) -> float:
    """Return the time to transfer `byte_count` bytes at `bandwidth` Mbit/s."""
    return 8 * byte_count / (bandwidth * 1e6)


def compute_paper_seconds(feature_shape: Sequence[int], sample_count: float, bandwidth: float) -> float:
    """Return the paper's Eq. 10: the time to upload fp32 features and download an fp32 gradient of the same size."""
    return compute_transfer_seconds(2 * 4 * math.prod(feature_shape) * sample_count, bandwidth)
