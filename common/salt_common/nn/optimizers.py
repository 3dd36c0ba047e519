"""The Muon optimizer and its learning rate schedule."""

from collections.abc import Iterable

import torch
from torch import nn

_WARMUP_FRACTION = 0.1
_MOMENTUM = 0.8  # low, since an adapter's stale gradients act as additional momentum
_BIAS_LEARNING_RATE = 1e-3
_READOUT_LEARNING_RATE = 1e-2
_NEWTON_SCHULZ_ITERATIONS = 4
_MOMENTUM_BUFFER_KEY = "average"  # stored in checkpoints


class Muon(torch.optim.Optimizer):
    """Nesterov momentum with an orthogonalized update, so that all directions of a layer learn at the same rate.

    This follows Jordan et al., 2024. torch's Muon rejects convolution weights, and is missing from a Jetson's torch.
    timm's computes a different update, so it would change the weights for a seed, and those of a resumed run.

    Args:
        weights: Tensors of two or more dimensions.
        lr: The learning rate.
        momentum: The decay factor of the gradient's moving average.
        weight_decay: The decoupled weight decay, as in AdamW.
        dtype: The precision of the orthogonalization.
    """

    def __init__(
        self, weights: Iterable[torch.Tensor], lr: float, momentum: float, weight_decay: float, dtype: torch.dtype
    ) -> None:
        super().__init__(weights, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update every weight from its gradient."""
        for group in self.param_groups:
            momentum = group["momentum"]
            for weight in group["params"]:
                momentum_buffer = self.state[weight].setdefault(_MOMENTUM_BUFFER_KEY, torch.zeros_like(weight))
                momentum_buffer.lerp_(weight.grad, 1 - momentum)
                direction = weight.grad.lerp(momentum_buffer, momentum).movedim(1, -1)  # channels-last: no copy
                update = _orthogonalize(direction.flatten(1), self._dtype).reshape(direction.shape)
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.add_(update.movedim(-1, 1), alpha=-group["lr"])


def create_muon_optimizers(
    module: nn.Module,
    lr: float,
    weight_decay: float,
    dtype: torch.dtype,
    readout_parameters: Iterable[torch.Tensor] = (),
) -> list[torch.optim.Optimizer]:
    """Return Muon for the matrices of `module`, and Adam for its vectors and for `readout_parameters`.

    `lr`, `weight_decay` and `dtype` apply to Muon only.
    """
    matrices = [parameter for parameter in module.parameters() if parameter.ndim > 1]
    vectors = [parameter for parameter in module.parameters() if parameter.ndim == 1]
    adam_groups = [
        {"params": vectors, "lr": _BIAS_LEARNING_RATE},
        {"params": list(readout_parameters), "lr": _READOUT_LEARNING_RATE},
    ]
    return [Muon(matrices, lr, _MOMENTUM, weight_decay, dtype), torch.optim.Adam(adam_groups, betas=(_MOMENTUM, 0.99))]


def linear_warmup_decay(step: int, step_count: int) -> float:
    """Return the learning rate factor at `step`: it rises to 1 in the first tenth of the steps, and falls to 0."""
    completed_fraction = (step + 0.5) / step_count
    return min(completed_fraction / _WARMUP_FRACTION, (1 - completed_fraction) / (1 - _WARMUP_FRACTION))


def step_optimizers(optimizers: Iterable[torch.optim.Optimizer], lr_factor: float) -> None:
    """Step each optimizer at `lr_factor` times its initial learning rate.

    Unlike LambdaLR, this keeps no step counter, so a resumed run has no scheduler state to restore.
    """
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = lr_factor * group.setdefault("initial_lr", group["lr"])
        optimizer.step()


def _orthogonalize(matrix: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Apply Newton–Schulz iterations, which move the singular values toward 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalize(matrix.T, dtype).T
    matrix = (matrix / (matrix.norm() + 1e-12)).to(dtype)
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=3.4445)
    return matrix
