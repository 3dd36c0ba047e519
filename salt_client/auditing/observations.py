"""Simulates on the device what a server would receive. Nothing is sent.

The scalar codec and the drops are omitted, because they only remove information and a real link may drop nothing.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from salt_client.channel import Channel
from salt_client.nn.feature_maps import convert_to_maps
from salt_client.remote.transform import Transform
from salt_common.data.dataset import map_in_batches
from salt_common.utils.typing import Floats, Indices

ObservationFunction = Callable[[Indices], Floats]
"""Returns what an attacker observes of the images at the given indices, as samples × channels × height × width."""

_MAX_SIMULATED_TRANSMISSIONS = 8


@dataclass(frozen=True, eq=False)
class SimulatedObservations:
    """An `ObservationFunction` that applies the channel's defenses to stored features, with new noise on each call.

    Attributes:
        features: The undefended features of all images.
        channel: The defenses to apply.
        clip_norm: The L2 norm that features are clipped to before noise is added.
        image_size: The height and width of the model's input.
        transmission_count: The number of independently noised transmissions that are averaged.
        denoise: The attacker's filter, from `create_denoiser`.
    """

    features: Floats
    channel: Channel
    clip_norm: float
    image_size: tuple[int, ...]
    transmission_count: int = 1
    denoise: Callable[[Floats], Floats] = np.asarray

    def __call__(self, indices: Indices) -> Floats:
        # The mean of many Gaussian samples is one sample of lower variance. No other defense has such a closed form.
        has_other_randomness = replace(self.channel, noise=0).is_randomized
        sample_count = min(self.transmission_count, _MAX_SIMULATED_TRANSMISSIONS) if has_other_randomness else 1
        channel = replace(self.channel, noise=self.channel.noise * math.sqrt(sample_count / self.transmission_count))
        flat_features = self.features[indices].astype(np.float32).reshape(len(indices), -1)
        pipeline = channel.create_pipeline(self.clip_norm)
        total = sum(pipeline.apply(flat_features, _generate_random_uint32)[0] for _ in range(sample_count))
        mean = (total / np.float32(sample_count)).reshape(len(indices), *self.features.shape[1:])
        return convert_to_maps(self.denoise(mean), self.image_size)

    def apply_adapter(self, adapt: Callable[[Floats], Floats]) -> "SimulatedObservations":
        """Return the observations of the same images after `adapt` has transformed their features."""
        features = map_in_batches(lambda indices: adapt(self.features[indices]), np.arange(len(self.features)))
        return replace(self, features=features)


def create_denoiser(bottleneck: Transform | None) -> Callable[[Floats], Floats]:
    """Return the projection onto the range of `bottleneck`, outside which a transmission has only noise."""
    if bottleneck is None:
        return np.asarray
    decoder = bottleneck.decoder
    squared_step = np.square(decoder.patch_basis).sum(axis=0).mean()  # its columns are orthogonal, and of equal norm
    return lambda features: decoder.decode(decoder.backward(features) / squared_step)


def average_pool(observe: ObservationFunction, indices: Indices) -> Floats:
    """Return each channel's spatial mean for the images at `indices`. Much of the noise cancels in that mean."""
    return map_in_batches(lambda batch_indices: observe(batch_indices).mean(axis=(2, 3)), indices)


def _generate_random_uint32(flat_features: NDArray, _label: str, count: int) -> NDArray[np.uint32]:
    """Replace the keyed PRF, so that a decoder sees new noise at each step and cannot memorize it."""
    random_uint64 = np.random.SFC64().random_raw((len(flat_features), (count + 1) // 2))
    return random_uint64.view(np.uint32)[:, :count]
