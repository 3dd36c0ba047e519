"""The passive server with auxiliary data, after FORA (Xu et al., 2024).

The server trains a substitute for the part of the device that it lacks, until the substitute's features of auxiliary
images are distributed as the received ones. It then inverts the substitute. PCAT and SDAR also train theirs through
the tail, which an audit cannot do without transmitting images. An exact copy, which `knows_adapter` has, is the limit
of all three.
"""

import numpy as np
import torch

from salt_client.auditing.attacks.base import Attack, register_attack
from salt_client.auditing.context import AttackContext
from salt_client.auditing.discriminator import PatchDiscriminator, create_gan_optimizer
from salt_client.auditing.metrics import ReconstructionMetrics
from salt_client.nn.adapters import ResidualAdapter
from salt_client.nn.remote_tail import as_batch_function
from salt_common.nn.optimizers import linear_warmup_decay, step_optimizers

_STEP_COUNT_DIVISOR = 3  # relative to a decoder's training
_MAX_BATCH_SIZE = 32
_MIN_BATCH_SIZE = 4
_MAX_BATCH_ELEMENTS = 1 << 19
_SUBSTITUTE_WIDTH = 32
_KERNEL_BANDWIDTHS = (0.25, 1.0, 4.0)  # relative to the mean squared distance


@register_attack("fora")
class SubstituteAdapterAttack(Attack):
    """Has the head, the defenses and unlabeled images. It never sees an image together with its adapted features."""

    title = "passive server with a substitute adapter (FORA)"

    def run(self, context: AttackContext) -> ReconstructionMetrics:
        substitute = as_batch_function(_train_substitute(context), context.task.device)
        return context.task.invert(context.adapted, trained_on=lambda indices: substitute(context.unadapted(indices)))


def compute_mmd(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Return the squared multi-kernel maximum mean discrepancy between two batches of equal size."""
    vectors = torch.cat([first, second]).flatten(1)
    products = vectors @ vectors.T
    squared_distances = products.diagonal()[:, None] + products.diagonal() - 2 * products
    squared_distances = squared_distances / squared_distances.detach().mean().clamp(min=1e-12)
    kernel = torch.stack([(-squared_distances / bandwidth).exp() for bandwidth in _KERNEL_BANDWIDTHS]).sum(0)
    count = len(first)
    return kernel[:count, :count].mean() + kernel[count:, count:].mean() - 2 * kernel[:count, count:].mean()


def _train_substitute(context: AttackContext) -> ResidualAdapter:
    """Half of the auxiliary images stand for the received traffic, and the others are the server's own."""
    task = context.task
    received_indices = task.auxiliary_indices[::2]
    own_indices = task.auxiliary_indices[1::2] if len(task.auxiliary_indices) > 1 else received_indices
    sample = context.unadapted(own_indices[:_MAX_BATCH_SIZE])
    scale = float(sample.std()) or 1.0
    batch_size = min(max(_MAX_BATCH_ELEMENTS // sample[0].size, _MIN_BATCH_SIZE), _MAX_BATCH_SIZE)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        substitute = ResidualAdapter(sample.shape[1:], width=_SUBSTITUTE_WIDTH, scale=scale).to(task.device)
    optimizer = create_gan_optimizer(substitute)
    discriminator = PatchDiscriminator(sample.shape[1], task.device)
    rng = np.random.default_rng(0)
    step_count = max(task.step_count // _STEP_COUNT_DIVISOR, 1)
    for step in range(step_count):
        received = torch.from_numpy(context.adapted(rng.choice(received_indices, batch_size))).to(task.device)
        own = torch.from_numpy(context.unadapted(rng.choice(own_indices, batch_size))).to(task.device)
        simulated = substitute(own)
        loss = discriminator.train_and_score(received / scale, simulated / scale) + compute_mmd(received, simulated)
        optimizer.zero_grad()
        loss.backward()
        step_optimizers([optimizer], linear_warmup_decay(step, step_count))
    return substitute.eval()
