"""The images that decoders reconstruct, and the differentiable similarity that they train for."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional as F

from salt_common.utils.typing import Floats

_MIN_IMAGE_SIDE = 11  # the size of SSIM's window
_MAX_IMAGE_SIDE = 64
_SSIM_WINDOW_SIDE = 6
_SSIM_STABILIZER = 9e-4  # Wang et al.'s C2 for a data range of 1


def resize_for_reconstruction(pixels: NDArray[np.uint8]) -> Floats:
    """Convert a batch of channels-last images to channels first, with values in [0, 1] and sides of 11 to 64."""
    size = np.clip(pixels.shape[1:3], _MIN_IMAGE_SIDE, _MAX_IMAGE_SIDE).tolist()
    return F.interpolate(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255, size, mode="area").contiguous().numpy()


def approximate_ssim(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """Return the contrast and structure terms of SSIM, over strided uniform windows, which are cheap to compute."""
    side = min(_SSIM_WINDOW_SIDE, *x.shape[2:])

    def average_windows(values: torch.Tensor) -> torch.Tensor:
        return F.avg_pool2d(values.contiguous(), side, stride=side // 2 or 1)

    mean_x, mean_y, mean_squares, mean_product = map(average_windows, (x, y, x * x + y * y, x * y))
    covariance = mean_product - mean_x * mean_y
    variance_sum = mean_squares - mean_x * mean_x - mean_y * mean_y
    return ((2 * covariance + _SSIM_STABILIZER) / (variance_sum + _SSIM_STABILIZER)).mean()
