"""The task that all inversion attacks share: the same auxiliary images, target images and scoring."""

from dataclasses import dataclass, field

import numpy as np
import torch
from skimage.metrics import structural_similarity

from salt_client.auditing.decoder import Decoder, train_decoder
from salt_client.auditing.metrics import EXAMPLE_COUNT, ReconstructionMetrics
from salt_client.auditing.observations import ObservationFunction
from salt_common.utils.typing import Floats, Indices


@dataclass(frozen=True, eq=False)
class ReconstructionTask:
    """Trains decoders on auxiliary images, and scores reconstructions of target images.

    Attributes:
        images: The auxiliary and the target images, as `resize_for_reconstruction` returns them.
        auxiliary_indices: The images that an attacker may train on.
        target_indices: The images that an attacker must reconstruct, and must not read.
        step_count: The number of training steps of an attacker's network.
        device: The device to train on.
    """

    images: Floats
    auxiliary_indices: Indices
    target_indices: Indices
    step_count: int
    device: torch.device
    _decoders: dict[ObservationFunction, Decoder] = field(default_factory=dict, init=False)
    _metrics: dict[tuple[Decoder, ObservationFunction], ReconstructionMetrics] = field(default_factory=dict, init=False)

    def invert(
        self, observe: ObservationFunction, *, trained_on: ObservationFunction | None = None
    ) -> ReconstructionMetrics:
        """Reconstruct the target images with a decoder, and score the result.

        Decoders and scores are cached by the identity of the arguments, so attacks share them at no cost.

        Args:
            observe: What the attacker observes of the target images.
            trained_on: What the decoder observes of the auxiliary images in training. The default is `observe`.
        """
        decoder = self.get_decoder(trained_on or observe)
        if (decoder, observe) not in self._metrics:
            self._metrics[decoder, observe] = self.score(decoder.reconstruct_images(observe, self.target_indices))
        return self._metrics[decoder, observe]

    def score(self, reconstructions: Floats) -> ReconstructionMetrics:
        """Score `reconstructions` of the target images, or of only the first `len(reconstructions)` of them."""
        originals = self.images[self.target_indices[: len(reconstructions)]]
        ssim = [_compute_ssim(*pair) for pair in zip(reconstructions, originals, strict=True)]
        mean_squared_errors = np.square(reconstructions - originals).mean(axis=(1, 2, 3))
        psnr = -10 * np.log10(mean_squared_errors + 1e-10).mean()
        return ReconstructionMetrics(float(np.mean(ssim)), float(psnr), reconstructions[:EXAMPLE_COUNT])

    def score_mean_image_baseline(self) -> ReconstructionMetrics:
        """Score the mean auxiliary image as the reconstruction of every target image."""
        mean_image = self.images[self.auxiliary_indices].mean(axis=0, keepdims=True)
        return self.score(np.repeat(mean_image, len(self.target_indices), axis=0))

    def get_decoder(self, observe: ObservationFunction) -> Decoder:
        """Return the decoder of `observe`, which is trained on first use."""
        if observe not in self._decoders:
            self._decoders[observe] = train_decoder(
                observe, self.images, self.auxiliary_indices, self.step_count, self.device
            )
        return self._decoders[observe]


def _compute_ssim(reconstruction: Floats, original: Floats) -> float:
    """Return Wang et al.'s SSIM, with a Gaussian window of 11 pixels."""
    return structural_similarity(
        reconstruction, original, data_range=1, channel_axis=0, gaussian_weights=True, use_sample_covariance=False
    )
