"""The parts of the training objective: soft targets, CutMix, NoPeek's penalty and random drop rates."""

import numpy as np
import torch
from torch.nn import functional as F

from salt_client.training.recipe import Recipe

_MAX_CUT_MIX_FRACTION = 0.5


def compute_soft_targets(
    labels: torch.Tensor, class_count: int, teacher_logits: torch.Tensor | None, recipe: Recipe
) -> torch.Tensor:
    """Return one-hot labels blended with the teacher's probabilities, or smoothed if `teacher_logits` is None."""
    one_hot = F.one_hot(labels, class_count).float()
    if teacher_logits is None:
        return one_hot * (1 - recipe.label_smoothing) + recipe.label_smoothing / class_count
    return one_hot.lerp((teacher_logits / recipe.temperature).softmax(1), recipe.distillation_weight)


def apply_cut_mix(
    features: torch.Tensor, targets: torch.Tensor, rng: np.random.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    """Give each sample a random region of the previous sample's features, and the same fraction of its target.

    The region is a rectangle of a feature map, or a range of tokens.
    """
    axes = (2, 3) if features.ndim == 4 else (1,)
    side_fraction = rng.uniform(0, _MAX_CUT_MIX_FRACTION) ** (1 / len(axes))
    region = [slice(None)] * features.ndim
    mixed_fraction = 1.0
    for axis in axes:
        size = features.shape[axis]
        length = round(size * side_fraction)
        start = rng.integers(size - length + 1)
        region[axis] = slice(start, start + length)
        mixed_fraction = mixed_fraction * length / size
    mixed_features = features.clone()
    mixed_features[tuple(region)] = features[tuple(region)].roll(1, 0)
    return mixed_features, targets.lerp(targets.roll(1, 0), mixed_fraction)


def compute_distance_correlation(images: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
    """Return NoPeek's penalty (Vepakomma et al., 2020), which is 1 if both batches have proportional distances."""
    return (_compute_centered_distances(images) @ _compute_centered_distances(features)).clamp(min=1e-9).sqrt()


def sample_drop_rates(drop_rate: float, count: int, rng: np.random.Generator) -> list[float]:
    """Return `count` rates from 0 to slightly above `drop_rate`, with a density that rises linearly.

    An adapter that is trained at a single drop rate is inaccurate at the others.
    """
    max_drop_rate = min(drop_rate + 0.1, (1 + drop_rate) / 2, 2 * drop_rate)
    return (max_drop_rate * np.sqrt(rng.random(count))).tolist()


def _compute_centered_distances(batch: torch.Tensor) -> torch.Tensor:
    """Return the double-centered matrix of pairwise distances, as a unit vector."""
    vectors = batch.float().flatten(1)
    distances = torch.cdist(vectors, vectors) * (1 - torch.eye(len(vectors), device=vectors.device))
    centered = distances - distances.mean(0) - distances.mean(1, keepdim=True) + distances.mean()
    return F.normalize(centered.flatten(), dim=0)
