"""How often a run sent its images, and the differential privacy of the Gaussian mechanism."""

from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field

from salt_client.defenses.gaussian import GaussianMechanism

DELTA = 1e-5
MAX_MEANINGFUL_EPSILON = 20


@dataclass(frozen=True)
class TransmissionStats:
    """How a training run sent its images.

    Attributes:
        transmission_count: The maximum number of times that one image was sent through the adapter.
        unadapted_fraction: The fraction of the images that was also sent once with no adapter, for the baseline.
        label_epsilon: The ε of the randomized response on the training labels, or None if they were not randomized.
        hides_labels: Whether the last run's requests, and their order, were independent of each image's label.
        has_bottleneck: Whether the adapter's transform also applied to the transmissions with no adapter.
    """

    transmission_count: Annotated[int, Field(alias="sends")] = 1
    unadapted_fraction: Annotated[float, Field(alias="bare_share")] = 0.0
    label_epsilon: float | None = None
    hides_labels: bool = False
    has_bottleneck: bool = False


@dataclass(frozen=True)
class PrivacyGuarantee:
    """The (ε, δ) of one prediction for an image that the adapter was not trained on.

    Attributes:
        noise: The standard deviation of the noise.
        clip_norm: The maximum L2 norm of a sample, or None without clipping.
        epsilon: ε, or None without clipping.
        delta: δ.
        statement: The guarantee and its limits, for reports.
        fisher_information: The mean diagonal of the Fisher information about pixels in [0, 1], if it was estimated.
        min_reconstruction_rmse: The resulting Cramér–Rao bound on an unbiased attacker's RMS error of a pixel.
    """

    noise: float
    clip_norm: float | None
    epsilon: float | None
    delta: float
    statement: str
    fisher_information: float | None = None
    min_reconstruction_rmse: float | None = None


def compute_gaussian_guarantee(mechanism: GaussianMechanism) -> PrivacyGuarantee:
    """Return the guarantee of one application of `mechanism`."""
    if not mechanism.clip:
        statement = "There is no ε: the features are not clipped, so the adapter can learn to outweigh the noise."
        return PrivacyGuarantee(mechanism.noise_std, None, None, DELTA, statement)
    from dp_accounting import get_epsilon_gaussian  # takes a second to import

    sensitivity = 2 * mechanism.clip_norm  # the maximum distance between two clipped samples
    epsilon = float(get_epsilon_gaussian(mechanism.noise_std / sensitivity, DELTA))
    decimal_count = 2 if epsilon < 100 else 0
    caveat = ", which is too large to promise anything" if epsilon > MAX_MEANINGFUL_EPSILON else ""
    statement = (
        f"With the norm clipped to {mechanism.clip_norm:g}, one prediction has ε = {epsilon:,.{decimal_count}f} at "
        f"δ = {DELTA:g}{caveat}.\nNo ε is claimed for the training images, and labels are not covered."
    )
    return PrivacyGuarantee(mechanism.noise_std, mechanism.clip_norm, epsilon, DELTA, statement)


def add_reconstruction_bound(guarantee: PrivacyGuarantee, fisher_information: float) -> PrivacyGuarantee:
    """Return `guarantee` with the Cramér–Rao bound for a positive `fisher_information`."""
    rmse = fisher_information**-0.5
    statement = (
        f"{guarantee.statement}\nBy Fisher information, an unbiased reconstruction from one prediction has an RMS "
        f"error of at least {rmse:.2g}, for pixels in [0, 1].\nAn attacker with a prior over images can do better."
    )
    return replace(guarantee, statement=statement, fisher_information=fisher_information, min_reconstruction_rmse=rmse)
