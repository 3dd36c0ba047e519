"""Attacks that train a copy of the tail on a device's queries."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch.nn import functional as F

from salt_common.nn.optimizers import create_muon_optimizers, linear_warmup_decay, step_optimizers
from salt_common.utils.registry import Registry
from salt_server.auditing.copy_network import TailCopy
from salt_server.auditing.queries import Queries, standardize_logits
from salt_server.output_defenses import Output

_LEARNING_RATE_SCALE = 0.35
_MAX_LEARNING_RATE = 0.03
_WEIGHT_DECAY = 0.1
_GRADIENT_LOSS_WEIGHT = 2.0
_SIGN_LOSS_SHARPNESS = 10.0


class ExtractionAttack(ABC):
    """A loss with which a device fits a `TailCopy` to its queries. It needs no labels.

    Attributes:
        output: The most revealing output that it uses. The audit repeats it against each defense of that output.
        scope: The scope of the grant that it needs.
        max_mixup_weight: The maximum weight of a second query in each training sample.
    """

    output: ClassVar[Output]
    scope: ClassVar[str]
    max_mixup_weight: ClassVar[float]

    @abstractmethod
    def compute_loss(self, network: TailCopy, batch: Queries) -> torch.Tensor:
        """Return the loss of `network` on `batch`, whose logits are standardized."""

    def train_copy(
        self, queries: Queries, step_count: int, batch_size: int, device: torch.device, seed: int
    ) -> TailCopy:
        """Return a new network on `device`, trained on `queries`."""
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            network = TailCopy(queries.features, queries.logits.shape[1]).to(device)
        generator = torch.Generator().manual_seed(seed)
        logits = standardize_logits(queries.logits)
        learning_rate = min(_LEARNING_RATE_SCALE / math.sqrt(step_count), _MAX_LEARNING_RATE)
        optimizers = create_muon_optimizers(network, learning_rate, _WEIGHT_DECAY, torch.float32)
        for step in range(step_count):
            rows, other_rows = torch.randint(len(logits), (2, batch_size), generator=generator)
            weights = self.max_mixup_weight * torch.rand(batch_size, 1, generator=generator)
            features = queries.features[rows]
            features.flatten(1).lerp_(queries.features[other_rows].flatten(1), weights)
            mixed_logits = logits[rows].lerp(logits[other_rows], weights)
            batch = (features, mixed_logits, queries.grad_output[rows], queries.gradients[rows])
            network.zero_grad()
            self.compute_loss(network, Queries(*(tensor.to(device) for tensor in batch))).backward()
            step_optimizers(optimizers, linear_warmup_decay(step, step_count))
        return network.requires_grad_(False)


EXTRACTION_ATTACKS: Registry[ExtractionAttack] = Registry("extraction attack")


@EXTRACTION_ATTACKS.register("logits")
class LogitDistillation(ExtractionAttack):
    """Matches the tail's logits, and its softened probabilities."""

    output = "logits"
    scope = "predict"
    max_mixup_weight = 0.5

    def compute_loss(self, network: TailCopy, batch: Queries) -> torch.Tensor:
        return _compute_distillation_loss(network(batch.features), batch)


@EXTRACTION_ATTACKS.register("gradients")
class GradientMatching(ExtractionAttack):
    """Also matches the direction of the tail's gradients, or their signs if they have one bit."""

    output = "gradients"
    scope = "train"
    max_mixup_weight = 0.3

    def compute_loss(self, network: TailCopy, batch: Queries) -> torch.Tensor:
        logits = network(batch.features.requires_grad_())
        (gradients,) = torch.autograd.grad(logits, batch.features, batch.grad_output, create_graph=True)
        directions = F.normalize(gradients.flatten(1))
        targets = batch.gradients.flatten(1)
        if ((targets == targets.amin(1, keepdim=True)) | (targets == targets.amax(1, keepdim=True))).all():
            signs = (targets - targets.mean(1, keepdim=True)).sign()
            margins = math.sqrt(targets.shape[1]) * (directions - directions.mean(1, keepdim=True)) * signs
            gradient_loss = F.softplus(-_SIGN_LOSS_SHARPNESS * margins).mean()
        else:
            gradient_loss = 1 - (directions * F.normalize(targets)).sum(1).mean()
        return _compute_distillation_loss(logits, batch) + _GRADIENT_LOSS_WEIGHT * gradient_loss


def _compute_distillation_loss(logits: torch.Tensor, batch: Queries) -> torch.Tensor:
    return F.cross_entropy(logits, batch.logits.softmax(1)) + F.mse_loss(logits, batch.logits)
