"""Attacker-aware training, after ResSFL (Li et al., 2022): the adapter learns to defeat a decoder that trains too."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from salt_client.nn.feature_maps import convert_to_maps
from salt_client.nn.image_similarity import approximate_ssim, resize_for_reconstruction
from salt_client.nn.translator import ConvTranslator


class InversionAdversary(nn.Module):
    """A decoder of the adapter's output. One backward pass of its loss trains it, and penalizes the adapter.

    Args:
        feature_shape: The shape of one sample's features.
        input_size: The channels, height and width of the model's input.
        feature_rms: The typical magnitude of the features.
        penalty_weight: The weight of the decoder's SSIM in the adapter's loss.
        observe: Maps the adapter's output to what the server decodes, differentiably.
    """

    def __init__(
        self,
        feature_shape: Sequence[int],
        input_size: Sequence[int],
        feature_rms: float,
        penalty_weight: float,
        observe: Callable[[torch.Tensor], torch.Tensor],
    ) -> None:
        super().__init__()
        self._image_size = input_size[1:]
        self._feature_rms = feature_rms
        self._penalty_weight = penalty_weight
        self._observe = observe
        map_shape = convert_to_maps(torch.empty(1, *feature_shape), self._image_size).shape[1:]
        image_shape = resize_for_reconstruction(np.zeros((1, *self._image_size, input_size[0]), np.uint8)).shape[1:]
        self.network = ConvTranslator(map_shape, image_shape)

    def forward(self, features: torch.Tensor, pixels: NDArray[np.uint8]) -> torch.Tensor:
        """Return the decoder's loss for `features` of the images `pixels`. Its gradient is reversed at `features`."""
        maps = convert_to_maps(self._observe(features).float(), self._image_size) / self._feature_rms
        if maps.requires_grad:
            maps.register_hook(lambda gradient: -self._penalty_weight * gradient)
        images = torch.from_numpy(resize_for_reconstruction(pixels)).to(features.device)
        return -approximate_ssim(0.5 + 0.25 * self.network(maps), images)
