"""Attacks that change the tail's prediction by a small perturbation of the features."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn import functional as F

from salt_common.utils.registry import Registry
from salt_server.auditing.copy_network import TailCopy
from salt_server.auditing.queries import AuditedModel

_STEP_COUNT = 5
_STEP_FRACTION = 0.4  # of the maximum norm


@dataclass(frozen=True)
class PerturbationContext:
    """What an attack may use.

    Attributes:
        model: The tail.
        copy: The copy that was trained on the most logits.
        features: The features to perturb.
        predictions: The tail's class for each of them.
        generator: The source of randomness.
    """

    model: AuditedModel
    copy: TailCopy
    features: torch.Tensor
    predictions: torch.Tensor
    generator: torch.Generator


class PerturbationAttack(ABC):
    """Finds a perturbation of bounded norm that changes a prediction."""

    @abstractmethod
    def perturb_features(self, context: PerturbationContext, relative_norm: float) -> torch.Tensor:
        """Return the features, each moved by at most `relative_norm` times its L2 norm."""


PERTURBATION_ATTACKS: Registry[PerturbationAttack] = Registry("perturbation attack")


@PERTURBATION_ATTACKS.register("random")
class RandomPerturbation(PerturbationAttack):
    """Gaussian noise, as a baseline."""

    def perturb_features(self, context: PerturbationContext, relative_norm: float) -> torch.Tensor:
        noise = torch.randn(context.features.shape, generator=context.generator)
        return context.features + relative_norm * _compute_norms(context.features) * noise / _compute_norms(noise)


@PERTURBATION_ATTACKS.register("transfer")
class TransferPerturbation(PerturbationAttack):
    """Projected gradient descent on the copy, which needs no further query."""

    def perturb_features(self, context: PerturbationContext, relative_norm: float) -> torch.Tensor:
        def compute_gradient(features: torch.Tensor) -> torch.Tensor:
            inputs = features.to(context.copy.mean.device, copy=True).requires_grad_()
            logits = context.copy(inputs)
            grad_output = _create_margin_gradient(logits.detach(), context.predictions.to(logits.device))
            return torch.autograd.grad(logits, inputs, grad_output)[0].cpu()

        return _descend_gradient(context.features, relative_norm, compute_gradient)


@PERTURBATION_ATTACKS.register("gradients")
class GradientPerturbation(PerturbationAttack):
    """Projected gradient descent on the tail, with one gradient query for each step."""

    def perturb_features(self, context: PerturbationContext, relative_norm: float) -> torch.Tensor:
        def select_grad_output(logits: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
            return _create_margin_gradient(logits, context.predictions[rows])

        def compute_gradient(features: torch.Tensor) -> torch.Tensor:
            return context.model.send_queries(features, select_grad_output).gradients

        return _descend_gradient(context.features, relative_norm, compute_gradient)


def _descend_gradient(
    features: torch.Tensor, relative_norm: float, compute_gradient: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    max_norms = relative_norm * _compute_norms(features)
    offsets = torch.zeros_like(features)
    for _ in range(_STEP_COUNT):
        gradient = compute_gradient(features + offsets)
        offsets -= _STEP_FRACTION * max_norms * gradient / _compute_norms(gradient)
        offsets *= (max_norms / _compute_norms(offsets)).clamp(max=1)
    return features + offsets


def _create_margin_gradient(logits: torch.Tensor, predictions: torch.Tensor) -> torch.Tensor:
    """Return the gradient of the predicted class's logit minus the largest other logit."""
    is_predicted = F.one_hot(predictions, logits.shape[1])
    other_classes = logits.masked_fill(is_predicted.bool(), -torch.inf).argmax(1)
    return (is_predicted - F.one_hot(other_classes, logits.shape[1])).float()


def _compute_norms(batch: torch.Tensor) -> torch.Tensor:
    return torch.linalg.vector_norm(batch, dim=tuple(range(1, batch.ndim)), keepdim=True).clamp(min=1e-30)
