"""The small convolutional network that attackers and attacker-aware training use, and its training loop."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import nn
from torch.nn import functional as F

from salt_common.nn.devices import select_compute_dtype
from salt_common.nn.optimizers import create_muon_optimizers, linear_warmup_decay, step_optimizers

_HIDDEN_CHANNELS = 64
_MAX_GRID_SIDE = 16
_BLOCK_COUNT = 3
_LEARNING_RATE = 0.015
_WEIGHT_DECAY = 0.1


class ConvTranslator(nn.Module):
    """Translates feature maps or images of one shape into another, through a hidden grid of at most 16 × 16.

    Args:
        input_shape: The channels, height and width of the input.
        output_shape: The channels, height and width of the output.
    """

    def __init__(self, input_shape: Sequence[int], output_shape: Sequence[int]) -> None:
        super().__init__()
        grid = [min(*sides, _MAX_GRID_SIDE) for sides in zip(input_shape[1:], output_shape[1:], strict=True)]
        stride = _compute_scale_factor(input_shape, grid)
        upscale_factor = _compute_scale_factor(output_shape, grid)
        self._input_size = [stride * side for side in grid]
        self._output_size = list(output_shape[1:])
        if stride > 1:
            self.input_conv = nn.Conv2d(input_shape[0], _HIDDEN_CHANNELS, kernel_size=stride, stride=stride)
        else:
            self.input_conv = nn.Conv2d(input_shape[0], _HIDDEN_CHANNELS, kernel_size=3, padding=1)
        self.blocks = nn.ModuleList(
            nn.Conv2d(_HIDDEN_CHANNELS, _HIDDEN_CHANNELS, kernel_size=3, padding=1) for _ in range(_BLOCK_COUNT)
        )
        self.global_context = nn.Linear(_HIDDEN_CHANNELS, _HIDDEN_CHANNELS)
        self.output_conv = nn.Sequential(
            nn.Conv2d(_HIDDEN_CHANNELS, output_shape[0] * upscale_factor**2, kernel_size=3, padding=1),
            nn.PixelShuffle(upscale_factor),
        )

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        """Return the translation of a batch of `maps`, in float32."""
        dtype = select_compute_dtype(maps.device)
        maps = _resize_maps(maps, self._input_size).to(dtype, memory_format=torch.channels_last)
        with torch.autocast(maps.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            hidden = self.input_conv(maps)
            hidden = hidden + self.global_context(hidden.mean((2, 3)).relu())[:, :, None, None]
            for block in self.blocks:
                hidden = hidden + block(hidden.relu())
            return _resize_maps(self.output_conv(hidden).float(), self._output_size)


def create_optimizers(network: nn.Module) -> list[torch.optim.Optimizer]:
    """Return the optimizers of an attacker's `network`."""
    dtype = select_compute_dtype(next(network.parameters()).device)
    return create_muon_optimizers(network, _LEARNING_RATE, _WEIGHT_DECAY, dtype)


def train_network(network: nn.Module, compute_loss: Callable[[], torch.Tensor], step_count: int) -> None:
    """Train `network` with Muon, and then freeze it. `compute_loss` must sample a new batch on each call."""
    network.to(memory_format=torch.channels_last)
    optimizers = create_optimizers(network)
    for step in range(step_count):
        network.zero_grad()
        compute_loss().backward()
        step_optimizers(optimizers, linear_warmup_decay(step, step_count))
    network.requires_grad_(False)


def _compute_scale_factor(shape: Sequence[int], grid: Sequence[int]) -> int:
    return math.ceil(max(shape[1] / grid[0], shape[2] / grid[1]))


def _resize_maps(maps: torch.Tensor, size: list[int]) -> torch.Tensor:
    return maps if list(maps.shape[2:]) == size else F.interpolate(maps, size, mode="bilinear")
