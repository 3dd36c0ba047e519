"""Removes from a transform the directions that predict pixels more than they affect the tail, in closed form.

In whitened coefficients, T holds each direction's share of the task-weighted variance, and P its share of the
covariance with the pixels of the same patch. The eigenvectors of T − λP with a positive eigenvalue are kept. This is
attacker-aware training against a linear attacker, solved exactly.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional as F

from salt_client.coding.basis import TransformBasis, TransformStage
from salt_common.codecs.transform import PatchLayout

_MAX_PATCH_COUNT = 1 << 14
_MIN_IMAGE_COUNT = 96  # the patches of one image are correlated
_MIN_PATCHES_PER_COMPONENT = 3  # with fewer, the covariance with the pixels is mostly sampling error
_PIXEL_PATCH_SIDE = 8
_PIXEL_WEIGHTS = (0.1, 0.05, 0.025, 0.0125)  # the values of λ to try, in order
_MAX_LOST_VARIANCE = 0.02  # of the task-weighted variance
_MIN_RELATIVE_VARIANCE = 1e-9


def select_erasure_image_count(layout: PatchLayout) -> int:
    """Return the number of images that `erase_pixels` can use. It is 0 for tokens, whose patches are not rectangles."""
    if len(layout.feature_shape) == 2:
        return 0
    return max(math.ceil(_MAX_PATCH_COUNT / layout.patch_count), _MIN_IMAGE_COUNT)


def extract_pixel_patches(pixels: NDArray[np.uint8], layout: PatchLayout) -> torch.Tensor:
    """Return a row of downscaled pixels for each patch of the features of a batch of channels-last images."""
    size = [
        _PIXEL_PATCH_SIDE * side // patch for side, patch in zip(layout.grid_shape, layout.patch_shape, strict=True)
    ]
    images = F.interpolate(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255, size, mode="area")
    return F.pixel_unshuffle(images, _PIXEL_PATCH_SIDE).permute(0, 2, 3, 1).flatten(0, 2)


def erase_pixels(basis: TransformBasis, coefficients: torch.Tensor, pixel_patches: torch.Tensor) -> TransformBasis:
    """Return `basis` without the directions that reveal pixels. It is unchanged if that would cost too much variance.

    Args:
        basis: The basis to restrict.
        coefficients: The result of `basis.compute_coefficients` for a sample of images.
        pixel_patches: The result of `extract_pixel_patches` for the same images.
    """
    patch_count, component_count = coefficients.shape
    if patch_count < _MIN_PATCHES_PER_COMPONENT * component_count:
        return basis
    coefficients = coefficients - coefficients.mean(0)
    variances, directions = torch.linalg.eigh((coefficients.T @ coefficients).double() / patch_count)
    variances = variances.clamp(min=_MIN_RELATIVE_VARIANCE * float(variances.max()) + 1e-30)
    whitening = directions / variances.sqrt()
    cross_covariance = whitening.T @ (coefficients.T @ (pixel_patches - pixel_patches.mean(0))).double()
    pixel_directions, strengths, _ = torch.linalg.svd(cross_covariance, full_matrices=False)
    pixel_shares = pixel_directions * (strengths / (strengths.sum() + 1e-30)) @ pixel_directions.T
    for weight in _PIXEL_WEIGHTS:
        gains, candidates = torch.linalg.eigh(torch.diag(variances / variances.sum()) - weight * pixel_shares)
        kept = candidates[:, gains > 0]
        kept_variances, rotation = torch.linalg.eigh(kept.T * variances @ kept)
        if kept_variances.sum() >= (1 - _MAX_LOST_VARIANCE) * variances.sum():
            kept = (kept @ rotation).flip(1)
            kept_variances = kept_variances.flip(0).clamp(min=1e-30)
            encoder = whitening @ kept * kept_variances.sqrt()
            decoder = directions * variances.sqrt() @ kept / kept_variances.sqrt()
            return basis.append_stage(TransformStage(encoder.float(), decoder.float(), kept_variances))
    return basis
