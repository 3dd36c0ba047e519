"""The transform of a run with heavy noise: a projection onto the directions that the tail still responds to.

The device decodes the coefficients itself, and then clips and adds noise. So the server gets no decoder, and every
other direction of the features contains only noise.
"""

import torch

from salt_client.nn.transform import TorchTransform
from salt_common.codecs.transform import MAX_COMPONENT_COUNT, MAX_PATCH_SIZE, Decoder, Encoder, PatchLayout

_RETAINED_ENERGY = 0.95  # of the Jacobian
_COEFFICIENT_RMS = 256  # in quantization steps, so that rounding is negligible


def fit_bottleneck(
    jacobian: torch.Tensor, features: torch.Tensor, clip_norm: float, device: torch.device
) -> TorchTransform:
    """Return a transform that centers features, projects them, and amplifies the result to a typical `clip_norm`.

    Args:
        jacobian: Gradients of the tail, from `measure_noise_jacobian`. They alone determine the directions.
        features: A sample of the head's output, which determines the mean and the gain.
        clip_norm: The L2 norm that features are clipped to.
        device: The device to encode on.
    """
    layout = PatchLayout.select(tuple(features.shape[1:]))
    gradient_positions = layout.to_positions(jacobian)
    channel_basis = _compute_principal_directions(gradient_positions.flatten(0, 1))[0]
    channel_basis = channel_basis[:, : MAX_PATCH_SIZE // layout.patch_area]
    patch_basis, energies = _compute_principal_directions(layout.to_patches(gradient_positions @ channel_basis))
    component_count = int((energies.cumsum(0) < _RETAINED_ENERGY * energies.sum()).sum()) + 1
    patch_basis = patch_basis[:, : min(component_count, MAX_COMPONENT_COUNT)]

    positions = layout.to_positions(features)
    mean = positions.mean((0, 1))
    coefficients = layout.to_patches((positions - mean) @ channel_basis) @ patch_basis
    coefficient_rms = float(coefficients.square().mean().sqrt()) or 1.0
    step = clip_norm / (_COEFFICIENT_RMS * (coefficients.numel() / len(features)) ** 0.5)
    encoder_basis = patch_basis * (_COEFFICIENT_RMS / coefficient_rms)
    encoder = Encoder.create(layout, mean.numpy(), channel_basis.numpy(), encoder_basis.numpy())
    decoder = Decoder.create(layout, 0 * mean.numpy(), channel_basis.numpy(), step * patch_basis.numpy())
    return TorchTransform(encoder, decoder, False, device)


def _compute_principal_directions(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return orthonormal columns in order of decreasing energy of `rows`, and those energies."""
    _, singular_values, directions = torch.linalg.svd(rows, full_matrices=False)
    return directions.T, singular_values.square()
