"""The calls that a device could make, and what they return."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from salt_common.data.dataset import map_in_batches
from salt_common.data.preprocessing import Preprocessing
from salt_common.utils.typing import Floats
from salt_server.output_defenses import OutputDefense
from salt_server.runtime.split_builder import ServedSplit

_BATCH_ELEMENTS = 1 << 20
_MAX_BATCH_SIZE = 128


@dataclass(frozen=True)
class Queries:
    """A device's record of its queries, with one row for each. A quota counts a row as one sample.

    Attributes:
        features: What it sent.
        logits: The response to `Forward`.
        grad_output: The gradient of the logits that it sent to `Backward`.
        gradients: The response to that.
    """

    features: torch.Tensor
    logits: torch.Tensor
    grad_output: torch.Tensor
    gradients: torch.Tensor

    def select_first(self, count: int) -> "Queries":
        """Return the first `count` queries."""
        return Queries(*(tensor[:count] for tensor in vars(self).values()))

    def apply_defense(self, defense: OutputDefense) -> "Queries":
        """Return the record that a server with `defense` would have produced."""
        values = defense.apply(getattr(self, defense.output).numpy())
        return replace(self, **{defense.output: torch.from_numpy(values)})


class AuditedModel:
    """Runs the head and the tail of `split` in float32. All tensors are on the CPU."""

    def __init__(self, head: nn.Module, split: ServedSplit, preprocessing: Preprocessing) -> None:
        self._head = head
        self._tail = split.tail
        self._preprocessing = preprocessing
        sample_size = int(max(np.prod(split.feature_shape), np.prod(preprocessing.input_size)))
        self._batch_size = max(min(_BATCH_ELEMENTS // sample_size, split.max_batch, _MAX_BATCH_SIZE), 1)

    @torch.no_grad()
    def compute_features(self, pixels: np.ndarray, on_progress: Callable[[int, int], None]) -> torch.Tensor:
        """Return the head's output for resized images."""

        def run_head(batch: np.ndarray) -> Floats:
            return self._head(torch.from_numpy(self._preprocessing.normalize(batch))).numpy()

        return torch.from_numpy(map_in_batches(run_head, pixels, self._batch_size, on_progress))

    def compute_logits(self, features: torch.Tensor) -> torch.Tensor:
        """Return the logits of `features`."""
        logits = map_in_batches(lambda batch: self._tail.predict(batch, exact=True), features.numpy(), self._batch_size)
        return torch.from_numpy(logits)

    def send_queries(
        self, features: torch.Tensor, select_grad_output: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    ) -> Queries:
        """Run a training step for each sample. `select_grad_output` receives a batch's logits and its row indices."""
        logits = []
        grad_output = []
        gradients = torch.empty_like(features)
        for rows in torch.arange(len(features)).split(self._batch_size):
            forward_pass = self._tail.forward_with_graph(features[rows].numpy(), exact=True)
            logits.append(torch.from_numpy(forward_pass.get_logits()))
            grad_output.append(select_grad_output(logits[-1], rows))
            gradients[rows] = torch.from_numpy(forward_pass.compute_gradient(grad_output[-1].numpy()))
        return Queries(features, torch.cat(logits), torch.cat(grad_output), gradients)


def standardize_logits(logits: torch.Tensor) -> torch.Tensor:
    """Center each row, and scale the batch to a standard deviation of 1. Neither changes a prediction."""
    centered = logits - logits.mean(1, keepdim=True)
    return centered / centered.std().clamp(min=1e-12)


def sample_grad_output(logits: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Return a random contrast of the classes for each row, with more weight on the probable ones."""
    weights = standardize_logits(logits).softmax(1).sqrt()
    contrast = weights * torch.randn(logits.shape, generator=generator)
    return F.normalize(contrast - weights * contrast.sum(1, keepdim=True) / weights.sum(1, keepdim=True))
