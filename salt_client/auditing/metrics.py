"""The measures of an attack's success."""

from dataclasses import dataclass, field

from salt_common.utils.typing import Floats

EXAMPLE_COUNT = 8
"""The number of reconstructions that a report shows for each attack."""


@dataclass(frozen=True)
class ReconstructionMetrics:
    """The similarity of reconstructed images to their originals.

    Attributes:
        ssim: The mean structural similarity, which is 1 for a perfect copy.
        psnr: The mean peak signal-to-noise ratio, in dB.
        examples: The first `EXAMPLE_COUNT` reconstructions.
    """

    ssim: float
    psnr: float
    examples: Floats = field(repr=False)

    def mix(self, other: "ReconstructionMetrics", other_fraction: float) -> "ReconstructionMetrics":
        """Return the weighted average for a data set in which `other_fraction` of the images score as `other` does."""
        return ReconstructionMetrics(
            ssim=self.ssim + other_fraction * (other.ssim - self.ssim),
            psnr=self.psnr + other_fraction * (other.psnr - self.psnr),
            examples=other.examples if other_fraction >= 0.5 else self.examples,
        )


@dataclass(frozen=True)
class InferenceMetrics:
    """The accuracy of inferred labels or attribute values.

    Attributes:
        accuracy: The attacker's accuracy, as a fraction.
        chance: The accuracy of the best constant prediction.
    """

    accuracy: float
    chance: float


AttackMetrics = ReconstructionMetrics | InferenceMetrics
