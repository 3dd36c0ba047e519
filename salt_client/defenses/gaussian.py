"""The Gaussian mechanism: norm clipping, then Gaussian noise."""

import logging
from dataclasses import dataclass, replace

from salt_client.defenses.base import MIN_NOISE_RATIO, Backward, Defense, FeatureScale, register_defense
from salt_client.defenses.norms import clip_norms, compute_feature_rms
from salt_client.defenses.prf import RandomSampler
from salt_common.errors import InputError
from salt_common.utils.typing import Floats

log = logging.getLogger(__name__)


@register_defense("gaussian")
@dataclass(frozen=True)
class GaussianMechanism(Defense):
    """Clips each sample's L2 norm, and adds Gaussian noise to each element.

    Attributes:
        noise_std: The standard deviation of the noise.
        clip: Whether to clip. Without clipping, the sensitivity is unbounded.
        clip_norm: The maximum L2 norm of a sample, if `clip` is true.
    """

    noise_std: float
    clip: bool
    clip_norm: float

    is_randomized = True

    @property
    def prf_label(self) -> str:
        return "noise"

    def apply(self, features: Floats, random_source: RandomSampler) -> tuple[Floats, Backward]:
        noise = random_source.sample_normal(features.shape[1])
        noise *= self.noise_std
        if not self.clip:
            return features + noise, lambda gradient: gradient
        clipped, backward = clip_norms(features, self.clip_norm)
        return clipped + noise, backward

    def merge(self, requested: "GaussianMechanism") -> "GaussianMechanism":
        if requested.noise_std <= self.noise_std:
            return self
        return replace(requested, clip=self.clip or requested.clip)

    def check_strength(self, scale: FeatureScale) -> None:
        # The device enforces the clip norm, so it bounds the features of every image, whatever head or adapter runs.
        rms = compute_feature_rms(self.clip_norm if self.clip else scale.measure_norm(), scale.shape)
        if not self.noise_std >= MIN_NOISE_RATIO * rms:
            raise InputError(
                f"noise={self.noise_std:g} hides nothing: the features for {scale.server} have an RMS of "
                f"{rms:.3g}, and the noise must be at least {MIN_NOISE_RATIO:g} times that.\n"
                f"Raise --noise to about {rms:.3g} or more, and check the result with salt-client audit."
            )
        log.info("The noise of %g is %.2g times the RMS of the features.", self.noise_std, self.noise_std / rms)

    def __str__(self) -> str:
        return f"noise {self.noise_std:g}"
