"""R3eLU, a randomized ReLU."""

from dataclasses import dataclass

import numpy as np

from salt_client.defenses.base import MIN_NOISE_RATIO, Backward, Defense, FeatureScale, register_defense
from salt_client.defenses.norms import compute_feature_rms
from salt_client.defenses.prf import RandomSampler
from salt_common.errors import ServerError
from salt_common.utils.typing import Floats


@register_defense("r3elu")
@dataclass(frozen=True)
class R3eLU(Defense):
    """Adds Laplace noise, applies a ReLU, and then zeroes elements at random.

    Attributes:
        keep_probability: The probability that a positive element is kept.
        feature_norm: The typical L2 norm of a sample. The scale of the noise is the corresponding RMS.
    """

    keep_probability: float
    feature_norm: float

    is_randomized = True

    @property
    def prf_label(self) -> str:
        return "relu"

    def apply(self, features: Floats, random_source: RandomSampler) -> tuple[Floats, Backward]:
        uniform_values = random_source.sample_uniform(3 * features.shape[1])
        keep_values, numerators, denominators = np.split(uniform_values, 3, axis=1)
        noise_scale = np.float32(compute_feature_rms(self.feature_norm, features.shape[1:]))
        output = features + noise_scale * np.log(numerators / denominators)  # this logarithm is Laplace-distributed
        keep_mask = (output > 0) & (keep_values <= self.keep_probability)
        output *= keep_mask
        return output, lambda gradient: gradient * keep_mask

    def merge(self, requested: "R3eLU") -> "R3eLU":
        return requested if requested.keep_probability < self.keep_probability else self

    def check_strength(self, scale: FeatureScale) -> None:
        measured_norm = scale.measure_norm()
        if not self.feature_norm >= MIN_NOISE_RATIO * measured_norm:
            raise ServerError(
                f"{scale.server} announces feature_norm={self.feature_norm:g}, but the head's output has a norm of "
                f"{measured_norm:.3g}, so the noise of --random-relu would hide nothing.\n"
                "Use --noise, or another server."
            )

    def __str__(self) -> str:
        return f"R3eLU {self.keep_probability:g}"
