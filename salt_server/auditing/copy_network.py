"""The network that a device trains in place of the tail, whose architecture it does not know."""

import math
from collections.abc import Sequence

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

_WIDTH_RANGE = (64, 128)
_MAX_WIDE_STEM_MACS = 10**7
_FINAL_SIDE = 2


class TailCopy(nn.Module):
    """A small convolutional network for feature maps, or a perceptron for tokens.

    Args:
        features: The training features, by which the input is standardized.
        class_count: The number of logits.
    """

    mean: torch.Tensor

    def __init__(self, features: torch.Tensor, class_count: int) -> None:
        super().__init__()
        self._has_maps = features.ndim == 4
        width = min(max(class_count, _WIDTH_RANGE[0]), _WIDTH_RANGE[1])
        if self._has_maps:
            self.register_buffer("mean", features.mean((0, 2, 3), keepdim=True))
            self.body = _build_convolutions(features.shape[1:], width)
            self.classifier: nn.Module = nn.Linear(width, class_count)
        else:
            self.register_buffer("mean", features.mean(0, keepdim=True))
            self.body = nn.Sequential(nn.Linear(features.shape[-1], width), nn.GELU())
            self.classifier = nn.Sequential(nn.Linear(2 * width, width), nn.GELU(), nn.Linear(width, class_count))
        self._scale = 1 / max(float((features[:64] - self.mean).std()), 1e-12)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        """Return the logits of `features`."""
        inputs = (features - self.mean) * self._scale
        if self._has_maps:
            return self.classifier(self.body(inputs.contiguous(memory_format=torch.channels_last)).mean((2, 3)))
        tokens = self.body(inputs.reshape(len(inputs), -1, inputs.shape[-1]))
        return self.classifier(torch.cat([tokens[:, 0], tokens.mean(1)], 1))  # the first may be a class token


def count_copy_macs(feature_shape: Sequence[int], class_count: int) -> int:
    """Return the multiply-adds of a `TailCopy` for one sample."""
    features = torch.ones(2, *feature_shape)
    with torch.random.fork_rng([]), FlopCounterMode(display=False) as counter:
        TailCopy(features, class_count)(features)
    return counter.get_total_flops() // (2 * len(features))


def _build_convolutions(feature_shape: Sequence[int], width: int) -> nn.Sequential:
    kernel_size = 3 if 9 * width * math.prod(feature_shape) <= _MAX_WIDE_STEM_MACS else 1
    layers = [nn.Conv2d(feature_shape[0], width, kernel_size, padding=kernel_size // 2), nn.GELU()]
    for _ in range(max(math.ceil(math.log2(max(feature_shape[1:]) / _FINAL_SIDE)), 1)):
        layers += [nn.Conv2d(width, width, 3, stride=2, padding=1), nn.GELU()]
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)
