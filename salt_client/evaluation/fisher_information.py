"""Estimates the Fisher information that one noised prediction has about its pixels, as Maeng et al., 2023, define it.

For features e(x) with Gaussian noise of standard deviation σ, the information matrix is JᵀJ / σ², where J is the
Jacobian of e. The head has no gradient, so Hutchinson's estimator of its trace uses finite differences.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from salt_client.artifacts.adapter import SavedAdapter
from salt_client.defenses.gaussian import GaussianMechanism
from salt_client.defenses.norms import clip_norms
from salt_client.remote.head import BatchFunction
from salt_common.data.dataset import map_in_batches
from salt_common.utils.typing import Floats

IMAGE_COUNT = 32
"""The number of images that suffices for `estimate_adapter_information`."""

_PROBE_COUNT = 4
_PROBE_STEP = 0.25 / 255
_BATCH_SIZE = 8


def estimate_fisher_information(encode: Callable[[Floats], Floats], images: Floats, noise_std: float) -> float:
    """Return the mean diagonal element of the information matrix, averaged over `images` with values in [0, 1]."""
    rng = np.random.default_rng(0)

    def compute_squared_norms(batch: Floats) -> Floats:
        features = encode(batch)
        probes = _PROBE_STEP * rng.choice(np.array([-1, 1], np.float32), (_PROBE_COUNT, *batch.shape))
        differences = np.stack([encode(batch + probe) - features for probe in probes], axis=1)
        return np.square(differences.reshape(len(batch), _PROBE_COUNT, -1)).sum(axis=2)

    squared_norms = map_in_batches(compute_squared_norms, images, _BATCH_SIZE)
    return float(squared_norms.mean()) / (images[0].size * (_PROBE_STEP * noise_std) ** 2)


def estimate_adapter_information(
    adapter: SavedAdapter, head: BatchFunction, adapt: BatchFunction, pixels: NDArray[np.uint8]
) -> float | None:
    """Return `estimate_fisher_information` for the predictions of `adapter`, whose functions are `head` and `adapt`.

    The result is None unless noise is the adapter's only defense, since the others need not be differentiable.
    """
    channel = adapter.channel
    if [type(defense) for defense in channel.build_defenses()] != [GaussianMechanism]:
        return None

    def encode_images(images: Floats) -> Floats:
        features = adapt(head(adapter.preprocessing.normalize(255 * images)))  # type: ignore[arg-type]
        if adapter.transform:
            features = adapter.transform.decoder.decode(adapter.transform.encode(features))
        features = features.reshape(len(features), -1)
        return clip_norms(features, adapter.model.feature_norm)[0] if channel.cap else features

    return estimate_fisher_information(encode_images, pixels.astype(np.float32) / 255, channel.noise)
