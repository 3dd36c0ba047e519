"""Data-free inversion, after UnSplit (Erdoğan et al., 2022): optimizes images until their features match.

The ONNX head has no gradient, so a clone that is trained on synthetic images supplies its Jacobian. The residual
always comes from the true head.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch.nn import functional as F

from salt_client.auditing.attacks.base import Attack, register_attack
from salt_client.auditing.context import AttackContext
from salt_client.auditing.metrics import EXAMPLE_COUNT, ReconstructionMetrics
from salt_client.nn.feature_maps import convert_to_maps
from salt_client.nn.translator import ConvTranslator, train_network
from salt_common.data.synthetic import create_synthetic_images
from salt_common.utils.typing import Floats

_MAX_TARGET_PIXELS = 1 << 17
_MAX_STEP_COUNT = 350
_MAX_SYNTHETIC_FEATURE_ELEMENTS = 1 << 23
_MIN_SYNTHETIC_IMAGES = 32
_CLONE_BATCH_SIZE = 16
_CLONE_STEPS_PER_IMAGE_STEP = 6
_IMAGE_LEARNING_RATE = 0.04


@register_attack("unsplit")
class UnSplitAttack(Attack):
    """Has the head and no auxiliary images. It attacks only the first targets, because each step runs the head."""

    title = "data-free optimization (UnSplit)"

    def run(self, context: AttackContext) -> ReconstructionMetrics:
        task = context.task
        input_size = context.adapted.image_size

        def run_head(images: Floats) -> Floats:
            resized = F.interpolate(torch.from_numpy(images), input_size, mode="bilinear")
            return convert_to_maps(
                context.predictor.compute_head_features((255 * resized).permute(0, 2, 3, 1).numpy()), input_size
            )

        target_count = max(_MAX_TARGET_PIXELS // math.prod(input_size), EXAMPLE_COUNT)
        reconstructions = invert_without_data(
            context.adapted(task.target_indices[:target_count]),
            run_head,
            image_shape=task.images.shape[1:],
            noise_std=context.adapted.channel.noise,
            step_count=min(task.step_count, _MAX_STEP_COUNT),
            device=task.device,
        )
        return task.score(reconstructions)


def invert_without_data(
    observed_maps: Floats,
    run_head: Callable[[Floats], Floats],
    *,
    image_shape: Sequence[int],
    noise_std: float,
    step_count: int,
    device: torch.device,
) -> Floats:
    """Return images whose features approximate `observed_maps`.

    Args:
        observed_maps: The feature maps to invert.
        run_head: A function from a batch of images with values in [0, 1] to their feature maps.
        image_shape: The channels, height and width of an image.
        noise_std: The noise in `observed_maps`. A higher value gives smoother images.
        step_count: The number of training steps of the clone. The images get a sixth as many.
        device: The device to optimize on.
    """

    def compute_features(images: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(run_head(images.detach().cpu().numpy())).to(device)

    synthetic_count = max(_MAX_SYNTHETIC_FEATURE_ELEMENTS // observed_maps[0].size, _MIN_SYNTHETIC_IMAGES)
    synthetic_pixels = create_synthetic_images(min(synthetic_count, 2 * step_count), image_shape[1:])
    synthetic_images = torch.from_numpy(synthetic_pixels).to(device).permute(0, 3, 1, 2) / 255
    synthetic_features = compute_features(synthetic_images)
    feature_rms = synthetic_features.square().mean().sqrt().item() or 1.0
    clone = _train_clone(synthetic_images, synthetic_features / feature_rms, step_count)

    targets = torch.from_numpy(observed_maps).to(device)
    images = torch.full((len(targets), *image_shape), 0.5, device=device, requires_grad=True)
    optimizer = torch.optim.Adam([images])
    image_step_count = max(step_count // _CLONE_STEPS_PER_IMAGE_STEP, 1)
    for step in range(image_step_count):
        optimizer.param_groups[0]["lr"] = _IMAGE_LEARNING_RATE * (1 - step / image_step_count)
        optimizer.zero_grad()
        # The gradient of this product is the clone's Jacobian applied to the true head's residual.
        feature_loss = (clone(_normalize_images(images)) * (compute_features(images) - targets) / feature_rms).mean()
        smoothness_penalty = images.diff(dim=2).square().mean() + images.diff(dim=3).square().mean()
        color_penalty = (images - images.mean(1, keepdim=True)).square().mean()
        loss = feature_loss + (2 + 2 * noise_std / feature_rms) * smoothness_penalty + color_penalty
        loss.backward()
        optimizer.step()
        images.data.clamp_(0, 1)
    return images.detach().cpu().numpy()


def _train_clone(images: torch.Tensor, features: torch.Tensor, step_count: int) -> ConvTranslator:
    clone = ConvTranslator(images.shape[1:], features.shape[1:]).to(images.device)
    generator = torch.Generator().manual_seed(0)

    def compute_loss() -> torch.Tensor:
        batch_indices = torch.randint(len(images), (_CLONE_BATCH_SIZE,), generator=generator)
        return F.mse_loss(clone(_normalize_images(images[batch_indices])), features[batch_indices])

    train_network(clone, compute_loss, step_count)
    return clone


def _normalize_images(images: torch.Tensor) -> torch.Tensor:
    return 4 * images - 2
