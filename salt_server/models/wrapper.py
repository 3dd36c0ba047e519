"""Adapts a network's inputs or outputs to those of a classifier."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn


class NetworkWrapper(nn.Module):
    """Computes `function(wrapped, images)`. Split points keep the names that they have in `wrapped`."""

    def __init__(self, wrapped: nn.Module, function: Callable[[Any, torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.wrapped = wrapped
        self.function = function

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.function(self.wrapped, images)


def unwrap_network(network: nn.Module) -> tuple[nn.Module, str]:
    """Return the network within all wrappers, and the prefix of its modules' names."""
    prefix = ""
    while isinstance(network, NetworkWrapper):
        network = network.wrapped
        prefix += "wrapped."
    return network, prefix
