"""A network that reconstructs images from features, trained on auxiliary images of the same distribution."""

from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional as F

from salt_client.auditing.observations import ObservationFunction
from salt_client.nn.image_similarity import approximate_ssim
from salt_client.nn.translator import ConvTranslator, train_network
from salt_common.data.dataset import map_in_batches
from salt_common.utils.typing import Floats, Indices

_GRID_CELLS_PER_BATCH = 2048  # the batch size times the cells of the decoder's hidden grid
_MAX_GRID_CELLS = 256
_MAX_BATCH_SIZE = 64
_MSE_WEIGHT = 10


@dataclass(frozen=True)
class Decoder:
    """A trained `network`, whose input is divided by `input_scale`."""

    network: ConvTranslator
    input_scale: float

    def __call__(self, maps: Floats) -> torch.Tensor:
        device = next(self.network.parameters()).device
        return 0.5 + 0.25 * self.network(torch.from_numpy(maps).to(device) / self.input_scale)

    def reconstruct_images(self, observe: ObservationFunction, indices: Indices) -> Floats:
        """Return the reconstructions of the images at `indices`, with values in [0, 1]."""
        return map_in_batches(lambda batch_indices: self(observe(batch_indices)).clamp(0, 1).cpu().numpy(), indices)


def compute_reconstruction_loss(reconstructions: torch.Tensor, originals: torch.Tensor) -> torch.Tensor:
    """Return a decoder's loss. An attacker that is scored by SSIM would also train for it."""
    return _MSE_WEIGHT * F.mse_loss(reconstructions, originals) - approximate_ssim(reconstructions, originals)


def train_decoder(
    observe: ObservationFunction, images: Floats, indices: Indices, step_count: int, device: torch.device
) -> Decoder:
    """Train a decoder to map observations to images.

    Args:
        observe: The source of the decoder's input.
        images: All images, as samples × RGB × height × width with values in [0, 1].
        indices: The images to train on.
        step_count: The number of optimizer steps.
        device: The device to train on.
    """
    sample_maps = observe(indices[:_MAX_BATCH_SIZE])
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        network = ConvTranslator(sample_maps.shape[1:], images.shape[1:]).to(device)
    decoder = Decoder(network, input_scale=float(sample_maps.std()) or 1.0)
    batch_size = min(_GRID_CELLS_PER_BATCH // min(sample_maps[0, 0].size, _MAX_GRID_CELLS), _MAX_BATCH_SIZE)
    rng = np.random.default_rng(0)

    def compute_loss() -> torch.Tensor:
        batch_indices = rng.choice(indices, batch_size)
        originals = torch.from_numpy(images[batch_indices]).to(device)
        return compute_reconstruction_loss(decoder(observe(batch_indices)), originals)

    train_network(network, compute_loss, step_count)
    return decoder
