"""Label protection for U-shaped training: no request depends on a sample's label.

The gradient of the loss with respect to the logits has its minimum at the label. So the device keeps it, and requests
the features' gradients along random orthonormal directions. Weighting those by the loss's derivative along each
direction gives an unbiased estimate of the true gradient, which is exact if the directions span all of the classes.
"""

from dataclasses import dataclass, replace

import numpy as np

from salt_client.remote.backend import CallOptions, Seed, TailBackend
from salt_client.remote.readout import Readout, SubsetReadout
from salt_client.remote.tail_client import TailCall, TailClient
from salt_common.utils.typing import Floats

_DIRECTION_STREAM = 3
_MIN_RELATIVE_SINGULAR_VALUE = 1e-5


def get_class_weights(readout: Readout, logit_count: int) -> Floats:
    """Return the gradient of each class's score with respect to the logits, up to a common factor."""
    if not isinstance(readout, SubsetReadout):
        return readout.weight[:, :logit_count]
    return (readout.class_indices[:, None] == np.arange(logit_count)).astype(np.float32)


def compute_gradient_basis(readout: Readout, logit_count: int) -> Floats:
    """Return orthonormal rows that span every gradient of a cross-entropy of `readout` with respect to the logits."""
    weights = get_class_weights(readout, logit_count).astype(np.float64)
    _, singular_values, directions = np.linalg.svd(weights - weights.mean(axis=0), full_matrices=False)
    rank = int((singular_values > _MIN_RELATIVE_SINGULAR_VALUE * singular_values[0]).sum())
    return directions[: max(rank, 1)].astype(np.float32)


def sample_directions(basis: Floats, sample_count: int, direction_count: int, rng: np.random.Generator) -> Floats:
    """Return uniformly random orthonormal vectors in the span of `basis`, as directions × samples × logits."""
    frames, triangles = np.linalg.qr(rng.standard_normal((sample_count, len(basis), min(direction_count, len(basis)))))
    frames *= np.sign(np.diagonal(triangles, axis1=1, axis2=2))[:, None]
    return np.einsum("nrd,rk->dnk", frames.astype(np.float32), basis)


@dataclass(frozen=True)
class LabelHidingBackend(TailBackend[tuple[TailCall, Seed]]):
    """Sends random directions in place of the logits' gradient.

    Attributes:
        tail_client: The client that sends them.
        basis: The result of `compute_gradient_basis`. It must not follow the readout's training, because a change of
            its span would reveal the labels of a batch.
        direction_count: The maximum number of directions for each sample. Each is one `Backward` call.
    """

    tail_client: TailClient
    basis: Floats
    direction_count: int

    def forward(self, features: Floats, options: CallOptions) -> tuple[Floats, tuple[TailCall, Seed]]:
        logits, call = self.tail_client.forward(features, options)
        return logits, (call, options.seed)

    def backward(self, handle: tuple[TailCall, Seed], grad_output: Floats) -> Floats:
        call, seed = handle
        rng = np.random.default_rng(None if seed is None else [*np.ravel(seed), _DIRECTION_STREAM])
        directions = sample_directions(self.basis, len(grad_output), self.direction_count, rng)
        return np.mean([self._estimate_gradient(call, vectors, grad_output) for vectors in directions], axis=0)

    def _estimate_gradient(self, call: TailCall, directions: Floats, grad_output: Floats) -> Floats:
        """Scale before the call's backward function, which may add the rate term's gradient."""
        factors = len(self.basis) * (directions * grad_output).sum(axis=1, keepdims=True)
        scaled_call = replace(call, defenses_backward=lambda gradient: call.defenses_backward(factors * gradient))
        return self.tail_client.backward(scaled_call, directions)
