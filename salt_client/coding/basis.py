"""Fits a transform to features and cut-layer gradients, in closed form.

C is the covariance of the features, and G that of the gradients. Under G^½, a unit of error changes the model's
decision equally in every direction, so all coefficients can share one quantization step. The eigenvectors U of
G^½ C G^½ then decorrelate them. The encoder is G^½ U, and the decoder is G^-½ U.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch

from salt_client.nn.transform import TorchTransform
from salt_common.codecs.transform import MAX_PATCH_SIDE, MAX_PATCH_SIZE, Decoder, Encoder, PatchLayout

_PATCHES_PER_DIMENSION = 3  # fewer give a covariance whose small eigenvalues are sampling error
_MIN_IMAGE_COUNT = 96  # the patches of one image are correlated
_MAX_IMAGE_COUNT = 1024
_MAX_SAMPLE_ELEMENTS = 1 << 26

_GRADIENT_REGULARIZATION = 0.02  # the weight of directions that no sampled gradient has, relative to the mean
_MIN_RETAINED_VARIANCE = 0.95  # of the first stage. Below it, smaller patches keep more channels
_MIN_COMPONENT_FRACTION = 1 / 8  # of a patch's values
_MIN_DEVIATION_IN_STEPS = 1 / 6  # a component that varies less is nearly always rounded to zero
_ROUNDING_VARIANCE = 1 / 12  # in squared steps


@dataclass(frozen=True)
class TransformStage:
    """A change of basis, whose columns are in order of decreasing variance."""

    encoder: torch.Tensor
    decoder: torch.Tensor
    variances: torch.Tensor

    def truncate(self, count: int) -> "TransformStage":
        """Return the first `count` columns."""
        return TransformStage(self.encoder[:, :count], self.decoder[:, :count], self.variances[:count])


@dataclass(frozen=True)
class TransformBasis:
    """A transform for any quantization step. `fit_basis` creates it. `is_redundant` is set by `add_redundancy`."""

    layout: PatchLayout
    _mean: torch.Tensor
    _channel_stage: TransformStage
    _patch_stage: TransformStage
    is_redundant: bool = False

    @property
    def max_deviation(self) -> float:
        """The standard deviation of the first component, in the unit of the step."""
        return math.sqrt(self._patch_stage.variances[0])

    def count_components(self, step: float) -> int:
        """Return the number of components of the transform for `step`."""
        return max(int((self._patch_stage.variances > (_MIN_DEVIATION_IN_STEPS * step) ** 2).sum()), 1)

    def create_transform(self, step: float, device: torch.device, component_count: int = 0) -> "FittedTransform":
        """Return the transform whose coefficients are in units of `step`, with `count_components(step)` by default."""
        channels = self._channel_stage
        patches = self._patch_stage.truncate(component_count or self.count_components(step))
        mean = self._mean.numpy()
        encoder = Encoder.create(self.layout, mean, channels.encoder.numpy(), patches.encoder.numpy() / step)
        decoder = Decoder.create(self.layout, mean, channels.decoder.numpy(), patches.decoder.numpy() * step)
        return FittedTransform(encoder, decoder, self.is_redundant, device, self, step)

    def compute_coefficients(self, features: torch.Tensor) -> torch.Tensor:
        """Return a row of all coefficients for each patch of a batch of `features`, for a step of 1."""
        positions = (self.layout.to_positions(features) - self._mean) @ self._channel_stage.encoder
        return self.layout.to_patches(positions) @ self._patch_stage.encoder

    def append_stage(self, stage: TransformStage) -> "TransformBasis":
        """Return the basis that applies `stage` to the coefficients of this one, at no more cost."""
        patches = self._patch_stage
        product = TransformStage(patches.encoder @ stage.encoder, patches.decoder @ stage.decoder, stage.variances)
        return replace(self, _patch_stage=product)

    def add_redundancy(self, drop_rate: float) -> "TransformBasis":
        """Return a basis that spreads the leading components over all coefficients, for a step of `max_deviation`.

        Drops and rounding then act as noise that is small and equal in every direction. Each component is first
        divided by the square root of its deviation, which minimizes the error, as in Jakubczak and Katabi's SoftCast.
        """
        stage = self._patch_stage
        coefficient_count = len(stage.variances)
        deviations = stage.variances.sqrt()
        noise_ratio = (drop_rate + _ROUNDING_VARIANCE) / (1 - drop_rate)
        # One more component removes its own variance from the error, but adds noise to all the others.
        errors = noise_ratio * deviations.cumsum(0).square() / coefficient_count - stage.variances.cumsum(0)
        component_count = int(errors.argmin()) + 1
        stage = stage.truncate(component_count)
        gaussian = torch.randn(coefficient_count, component_count, generator=torch.Generator().manual_seed(0))
        frame = torch.linalg.qr(gaussian).Q.T
        gains = deviations[:component_count].sqrt().float()
        variances = (deviations[:component_count].sum() / coefficient_count).expand(coefficient_count)
        spread_stage = TransformStage(stage.encoder / gains @ frame, stage.decoder * gains @ frame, variances)
        return replace(self, _patch_stage=spread_stage, is_redundant=True)


@dataclass(frozen=True)
class FittedTransform(TorchTransform):
    """A transform, with the `basis` and the quantization `step` that it was created from."""

    basis: TransformBasis
    step: float

    @property
    def component_count(self) -> int:
        """The number of coefficients of a patch."""
        return self.encoder.latent_shape[0]

    def replace_step(self, step: float) -> "FittedTransform":
        """Return the transform with the same components, for another step."""
        return self.basis.create_transform(step, self.device, self.component_count)


def select_image_count(feature_shape: tuple[int, ...]) -> int:
    """Return the number of images that `fit_basis` needs. It bounds the memory of their features."""
    patch_count = PatchLayout.select(feature_shape).patch_count
    image_count = max(math.ceil(_PATCHES_PER_DIMENSION * MAX_PATCH_SIZE / patch_count), _MIN_IMAGE_COUNT)
    return max(min(image_count, _MAX_IMAGE_COUNT, _MAX_SAMPLE_ELEMENTS // math.prod(feature_shape)), 1)


def estimate_min_macs(feature_shape: tuple[int, ...]) -> int:
    """Return the multiply-adds of a transform with the largest patches, and the fewest components worth fitting."""
    layout = PatchLayout.select(feature_shape)
    channel_count = min(layout.channel_count, MAX_PATCH_SIZE // layout.patch_area)
    return layout.count_macs(channel_count, math.ceil(_MIN_COMPONENT_FRACTION * channel_count * layout.patch_area))


def fit_basis(
    features: Sequence[torch.Tensor], gradients: Sequence[torch.Tensor], max_component_count: int, max_macs: float
) -> TransformBasis:
    """Fit both stages.

    Args:
        features: Batches of features, of any floating-point dtype.
        gradients: Their gradients.
        max_component_count: The maximum number of coefficients of a patch.
        max_macs: The maximum multiply-adds of encoding one sample. At least one component is kept.
    """
    layout = PatchLayout.select(tuple(features[0].shape[1:]))
    image_count = sum(map(len, features))
    mean = sum(layout.to_positions(batch.float()).mean(1).sum(0) for batch in features) / torch.tensor(image_count)

    def to_positions(batches: Sequence[torch.Tensor], offset: torch.Tensor | float) -> Iterable[torch.Tensor]:
        return (layout.to_positions(batch.float()) - offset for batch in batches)

    channel_stage = _fit_stage(to_positions(features, mean), to_positions(gradients, 0))
    layout, channel_count = _select_patches(layout, channel_stage.variances, image_count, max_macs)
    channel_stage = channel_stage.truncate(channel_count)
    patch_stage = _fit_stage(
        (layout.to_patches(batch @ channel_stage.encoder) for batch in to_positions(features, mean)),
        (layout.to_patches(batch @ channel_stage.decoder) for batch in to_positions(gradients, 0)),
    )
    base_macs = layout.count_macs(channel_count, 0)
    max_count_within_macs = (max_macs - base_macs) / (layout.count_macs(channel_count, 1) - base_macs)
    patch_stage = patch_stage.truncate(max(int(min(max_component_count, max_count_within_macs)), 1))
    return TransformBasis(layout, mean, channel_stage, patch_stage)


def _select_patches(
    layout: PatchLayout, variances: torch.Tensor, image_count: int, max_macs: float
) -> tuple[PatchLayout, int]:
    """Return the largest patches for which enough channels can be kept, and the number of those channels."""
    for max_side in range(MAX_PATCH_SIDE, 0, -1):
        layout = PatchLayout.select(layout.feature_shape, max_side)
        patch_size = min(image_count * layout.patch_count // _PATCHES_PER_DIMENSION, MAX_PATCH_SIZE)
        max_count_within_macs = max_macs / layout.count_macs(1, layout.channel_count // 2)
        channel_count = max(int(min(layout.channel_count, patch_size // layout.patch_area, max_count_within_macs)), 1)
        if variances[:channel_count].sum() >= _MIN_RETAINED_VARIANCE * variances.sum():
            break
    return layout, channel_count


def _fit_stage(features: Iterable[torch.Tensor], gradients: Iterable[torch.Tensor]) -> TransformStage:
    covariance = _compute_second_moment(features)
    metric = _compute_second_moment(gradients)
    weights, directions = torch.linalg.eigh(metric / metric.diagonal().mean().clamp(min=1e-300))
    roots = (weights + _GRADIENT_REGULARIZATION).sqrt()
    scaled_directions = directions * roots
    variances, components = torch.linalg.eigh(scaled_directions.T @ covariance @ scaled_directions)
    components = components.flip(1)
    encoder = scaled_directions @ components
    decoder = directions / roots @ components
    return TransformStage(encoder.float(), decoder.float(), variances.flip(0).clamp(min=1e-30))


def _compute_second_moment(batches: Iterable[torch.Tensor]) -> torch.Tensor:
    """Return the mean outer product of the vectors along the last dimension, in float64."""
    total = torch.zeros((), dtype=torch.float64)
    row_count = 0
    for batch in batches:
        rows = batch.flatten(0, -2)
        total = total + (rows.T @ rows).double()
        row_count += len(rows)
    return total / row_count
