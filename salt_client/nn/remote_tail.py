"""The head and the remote tail as torch modules."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from salt_client.remote.backend import CallOptions, Seed, TailBackend
from salt_client.remote.head import BatchFunction
from salt_common.utils.metrics import CallMetrics
from salt_common.utils.typing import Floats


class HeadModule(nn.Module):
    """Wraps a frozen head that runs on NumPy arrays. No gradient passes through it."""

    def __init__(self, function: BatchFunction) -> None:
        super().__init__()
        self._function = function

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Return the features of preprocessed `images`, on the same device."""
        return torch.from_numpy(self._function(_to_array(images))).to(images.device)


class RemoteTail(nn.Module):
    """Maps features to logits through a `TailBackend`. Autograd passes through it.

    Args:
        backend: Runs the tail.
        metrics: Accumulates the time and bytes of all calls. It is available as the attribute `meter`.
    """

    def __init__(self, backend: TailBackend, metrics: CallMetrics | None = None) -> None:
        super().__init__()
        self.backend = backend
        self.meter = metrics or CallMetrics()

    def forward(
        self, features: torch.Tensor, *, seed: Seed = None, drop_rates: Sequence[float] | None = None
    ) -> torch.Tensor:
        """Return the logits of `features`, on the same device.

        Args:
            features: A batch of the model's `feature_shape`.
            seed: Determines which elements the channel drops. None samples new drops.
            drop_rates: An uplink drop rate for each sample, in place of the channel's.

        Raises:
            InputError: `features` has the wrong shape, or is not finite.
            LimitError: The batch is larger than the server accepts.
        """
        options = CallOptions(_requires_grad(features), seed, drop_rates, self.meter)
        logits, handle = self.backend.forward(_to_array(features), options)
        backward = partial(self.backend.backward, handle)
        return _RemoteFunction.apply(features.cpu(), logits, backward).to(features.device)

    def cross_entropy(self, features: torch.Tensor, labels: torch.Tensor, *, seed: Seed = None) -> torch.Tensor:
        """Return `F.cross_entropy(self(features), labels)`, with its gradient computed in the same round trip.

        The labels are sent to the server. If the connection verifies gradients, the loss is computed locally instead.
        """
        options = CallOptions(_requires_grad(features), seed, None, self.meter)
        result = self.backend.compute_loss_gradient(_to_array(features), labels.cpu().numpy(), options)
        if result is None:
            return F.cross_entropy(self(features, seed=seed), labels.to(features.device))
        loss, gradient = result
        return _RemoteFunction.apply(features.cpu(), loss, lambda scale: scale * gradient).to(features.device)


class _RemoteFunction(torch.autograd.Function):
    """Attaches a remote result to the autograd graph.

    It sees CPU tensors only, so its backward pass blocks the caller's thread and not CUDA's single autograd thread.
    """

    @staticmethod
    def forward(ctx: Any, features: torch.Tensor, result: Any, backward: Callable[[Floats], Floats]) -> torch.Tensor:
        ctx.compute_gradient = backward
        ctx.template = torch.empty_like(features)
        return torch.as_tensor(result, dtype=torch.float32)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        gradient = torch.from_numpy(ctx.compute_gradient(_to_array(grad_output))).to(ctx.template.dtype)
        # Without the features' memory format, every backward kernel of the adapter takes its slow path.
        return torch.empty_like(ctx.template).copy_(gradient), None, None


def as_batch_function(module: Callable[[torch.Tensor], torch.Tensor], device: torch.device) -> BatchFunction:
    """Return a function that runs `module` on `device`, without autograd, from and to NumPy arrays."""

    def run_module(batch: Floats) -> Floats:
        with torch.no_grad():
            return _to_array(module(torch.from_numpy(batch).to(device)))

    return run_module


def _requires_grad(features: torch.Tensor) -> bool:
    return features.requires_grad and torch.is_grad_enabled()


def _to_array(tensor: torch.Tensor) -> Floats:
    return tensor.detach().contiguous().cpu().float().numpy()
