"""The L2 norm and the RMS of features."""

import math
from collections.abc import Sequence

import numpy as np

from salt_client.defenses.base import Backward
from salt_common.utils.typing import Floats


def compute_feature_rms(norm: float, feature_shape: Sequence[int]) -> float:
    """Return the root mean square of the elements of a sample that has the L2 norm `norm`."""
    return norm / math.sqrt(math.prod(feature_shape))


def clip_norms(features: Floats, max_norm: float) -> tuple[Floats, Backward]:
    """Scale each flat row of `features` down to an L2 norm of at most `max_norm`.

    Returns:
        The clipped features, and their backward function.
    """
    norms = np.sqrt(np.einsum("ij,ij->i", features, features))[:, None]
    factors = (max_norm / np.maximum(norms, max_norm)).astype(np.float32)
    clipped = features * factors

    def backward(gradient: Floats) -> Floats:
        radial_component = np.einsum("ij,ij->i", gradient, clipped)[:, None] / max_norm**2
        return factors * (gradient - (factors < 1) * radial_component * clipped)

    return clipped, backward
