"""Reconstructs the settings of a run from a checkpoint of format 1, which does not store them.

These are the rules of the release that wrote format 1. They must not follow later changes to `settings`.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from salt_client.channel import Channel
from salt_client.nn.readout import LinearReadoutModule
from salt_client.remote.readout import LinearReadout
from salt_client.training.checkpoint_file import Choices
from salt_client.training.recipe import Recipe
from salt_client.training.settings import Measurements, SurrogateSchedule, TrainingSettings
from salt_common.codecs.base import COMPACT, Codec
from salt_common.protocol.model_info import ModelInfo
from salt_common.utils.typing import Floats, Indices

SELECTION_VERSION = 1
MIN_CONTRAST_GAIN = 1.4

FORMAT_2_SIGNATURE_DEFAULTS: dict[str, Any] = {
    "bottleneck": True,
    "erase_pixels": False,
    "adversary_weight": 0.0,
    "pruned_fraction": 0.0,
    "hide_labels": False,
    "direction_count": 3,
}
"""The requested values to assume for the keys that early checkpoints of format 2 lack. Their stored settings apply."""

SIGNATURE_DEFAULTS: dict[str, Any] = FORMAT_2_SIGNATURE_DEFAULTS | {
    "bottleneck": False,
    "erase_pixels": False,
    "split": None,
    "transform": False,
    "byte_budget": None,
    "rate_weight": 0.0,
    "feature_statistics": False,
}
"""For each key that the run signature gained after format 1, the value that is equivalent to format 1's behavior.

A nested key is written with dots, such as `codecs.gradient.encoding`.
"""


def adjust_recipe(recipe: Recipe, channel: Channel, model_info: ModelInfo) -> Recipe:
    """Return `recipe` as format 1 stored it in the run signature: adjusted for the channel's noise and drops."""
    recipe = replace(
        recipe, transform=False, rate_weight=0.0, feature_statistics=False, bottleneck=False, erase_pixels=False
    )
    if channel.is_randomized and recipe.max_transmissions:
        epochs = min(recipe.epochs or recipe.max_transmissions, recipe.max_transmissions)
        recipe = replace(recipe, epochs=epochs, distillation_weight=0.0, normalize_contrast=False, output_relu=False)
        noise_to_signal_ratio = channel.noise * math.sqrt(math.prod(model_info.feature_shape)) / model_info.feature_norm
        if recipe.readout and noise_to_signal_ratio >= 3:
            recipe = replace(recipe, surrogate_pretraining=True, temperature=2 * recipe.temperature)
    if recipe.randomize_drop_rate and channel.loss_rate >= 0.5:
        codecs = replace(COMPACT, gradient=Codec("int4")) if recipe.codecs == COMPACT else recipe.codecs
        recipe = replace(recipe, output_relu=False, codecs=codecs, temperature=1.5 * recipe.temperature)
    return recipe


def fit_readouts(classes: tuple[str, ...], logits: Floats, labels: Indices) -> Iterator[LinearReadout]:
    """Yield the readouts whose best one decided on the contrast normalization, which format 1 does not store."""
    for whitening in (0.0, 0.5):
        module = LinearReadoutModule(classes, torch.from_numpy(logits), whitening)
        for penalty in (0.1, 0.03, 0.01, 0.003, 0.001):
            module.fit(module.whiten(torch.from_numpy(logits)), torch.from_numpy(labels), penalty)
            yield module.to_readout()


def migrate_settings(
    recipe: Recipe,
    channel: Channel,
    model_info: ModelInfo,
    image_count: int,
    measurements: Measurements,
    seed: int,
    choices: Choices | None,
) -> TrainingSettings:
    """Return the settings of format 1 for the arguments of `resolve_settings`, and the stored `choices` if any."""
    recipe = adjust_recipe(recipe, channel, model_info)
    memory_limit = max((1 << 21) // math.prod(model_info.feature_shape), 1)
    default_batch_size = min(128 if image_count >= 5000 else 32, memory_limit, model_info.max_batch)
    batch_size = min(recipe.batch_size or default_batch_size, image_count)
    default_epochs = max(round(135 / image_count**0.25), 1)
    epochs = recipe.epochs or default_epochs
    allows_cut_mix = recipe.augment and recipe.readout and not recipe.decorrelation and image_count < 5000
    max_view_count = 6 if recipe.augment else 0
    choices = choices or Choices(
        subset_readout=measurements.subset_readout,
        flip=measurements.is_flip_invariant,
        cut_mix=allows_cut_mix,
    )

    def select_learning_rate(epoch_count: int) -> float:
        return recipe.learning_rate or min(0.45 / math.sqrt(epoch_count * math.ceil(image_count / batch_size)), 0.04)

    surrogate_schedule = None
    if recipe.surrogate_pretraining:
        surrogate_epochs = math.ceil(default_epochs / 3)
        surrogate_schedule = SurrogateSchedule(
            epochs=surrogate_epochs,
            learning_rate=select_learning_rate(surrogate_epochs),
            view_count=min(surrogate_epochs, max_view_count),
            cut_mix=allows_cut_mix,
        )
    resolved: dict[str, Any] = {
        "epochs": epochs,
        "batch_size": batch_size,
        "learning_rate": select_learning_rate(epochs) / (2 if surrogate_schedule else 1),
        "distillation_weight": recipe.distillation_weight if recipe.readout and epochs >= 5 else 0.0,
        "normalize_contrast": measurements.normalization is not None,
    }
    return TrainingSettings(
        **(vars(recipe) | resolved),
        seed=seed,
        drop_rate=channel.loss_rate,
        view_count=0 if surrogate_schedule else min(math.ceil(epochs / 4), max_view_count),
        flip=choices.flip,
        cut_mix=choices.cut_mix,
        balance_classes=False,
        subset_readout=choices.subset_readout,
        normalization=measurements.normalization,
        surrogate_schedule=surrogate_schedule,
        selection_version=SELECTION_VERSION,
    )
