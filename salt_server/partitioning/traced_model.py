"""Defines a model's graph, and the measurements that are needed to split it."""

from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import sha256

import torch
from torch import fx

EXAMPLE_BATCH_SIZE = 2
BATCH_SIZE_KEY = "is_batch_size"
"""Marks in `Node.meta` a read of the input's batch size, which any stage can repeat on its own input."""

VECTOR_KEY = "is_feature_vector"
"""Marks in `Node.meta` a batch of vectors before the last layer. It passes between stages as feature maps of 1 × 1."""

ModuleOutputs = Mapping[str, list[fx.Node | None]]
"""By module name, the output node of each call, or None where the output is not a single node."""


@dataclass(frozen=True)
class NodeProfile:
    """A node's shape, and the cost for one image of all nodes up to and including it.

    Args:
        shape: The shape of the node's tensor, including the batch dimension.
        macs: The multiply-adds.
        selection_macs: The multiply-adds by which the default split is selected.
        weight_bytes: The size of the weights.
    """

    shape: tuple[int, ...]
    macs: int
    selection_macs: int
    weight_bytes: int


@dataclass(frozen=True)
class TracedModel:
    """A model's graph, with the measurements that are needed to split it.

    Args:
        name: The model's name, for error messages.
        graph_module: The traced copy of the network.
        example_inputs: A batch of `EXAMPLE_BATCH_SIZE` synthetic images.
        example_logits: The untraced network's output for `example_inputs`.
        module_outputs: The output nodes of each module.
        profiles: The profile of each node that is a float tensor, in order of execution.
        has_one_logit: Whether the network has one logit, to which the graph prepends a logit of 0.
    """

    name: str
    graph_module: fx.GraphModule
    example_inputs: torch.Tensor
    example_logits: torch.Tensor
    module_outputs: ModuleOutputs
    profiles: Mapping[fx.Node, NodeProfile]
    has_one_logit: bool = False

    @property
    def output_profile(self) -> NodeProfile:
        """The profile of the logits, which has the whole model's cost."""
        return next(reversed(list(self.profiles.values())))

    @property
    def total_macs(self) -> int:
        """The multiply-adds of the whole model for one image."""
        return self.output_profile.macs

    def compute_digest(self) -> str:
        """Return a cache key of the computation, apart from the weights. It depends on the machine."""
        description = f"{self.graph_module.code} {self.graph_module!r} {self.example_inputs.shape}"
        return sha256(description.encode() + self.example_logits.detach().numpy().tobytes()).hexdigest()


def is_close(actual: torch.Tensor, expected: torch.Tensor, tolerance: float = 1e-3) -> bool:
    """Return whether the shapes match and the relative L2 error is at most `tolerance`."""
    return actual.shape == expected.shape and bool((actual - expected).norm() <= tolerance * expected.norm())
