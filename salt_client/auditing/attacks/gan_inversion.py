"""Inversion by a conditional GAN, whose discriminator makes reconstructions look like the auxiliary images."""

import copy

import numpy as np
import torch

from salt_client.auditing.attacks.base import Attack, register_attack
from salt_client.auditing.context import AttackContext
from salt_client.auditing.decoder import compute_reconstruction_loss
from salt_client.auditing.discriminator import PatchDiscriminator, create_gan_optimizer
from salt_client.auditing.metrics import ReconstructionMetrics
from salt_common.nn.optimizers import linear_warmup_decay, step_optimizers

_STEP_COUNT_DIVISOR = 5  # relative to a decoder's training
_BATCH_SIZE = 16
_LEARNING_RATE = 3e-4
_ADVERSARIAL_WEIGHT = 0.1


@register_attack("gan")
class GanInversion(Attack):
    """Continues to train the adapter-aware decoder as a generator, which trades some PSNR for sharper images."""

    title = "conditional GAN"

    def run(self, context: AttackContext) -> ReconstructionMetrics:
        task = context.task
        generator = copy.deepcopy(task.get_decoder(context.adapted))
        optimizer = create_gan_optimizer(generator.network.requires_grad_(), _LEARNING_RATE)
        discriminator = PatchDiscriminator(task.images.shape[1], task.device)
        rng = np.random.default_rng(1)
        step_count = max(task.step_count // _STEP_COUNT_DIVISOR, 1)
        for step in range(step_count):
            indices = rng.choice(task.auxiliary_indices, _BATCH_SIZE)
            images = torch.from_numpy(task.images[indices]).to(task.device)
            generated = generator(context.adapted(indices))
            adversarial_loss = discriminator.train_and_score(4 * images - 2, 4 * generated - 2)
            optimizer.zero_grad()
            (compute_reconstruction_loss(generated, images) + _ADVERSARIAL_WEIGHT * adversarial_loss).backward()
            step_optimizers([optimizer], linear_warmup_decay(step, step_count))
        generator.network.requires_grad_(False)
        return task.score(generator.reconstruct_images(context.adapted, task.target_indices))
