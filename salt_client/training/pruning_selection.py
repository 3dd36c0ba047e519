"""Selects the channels that a run prunes, on the device, before any image is transmitted."""

from dataclasses import replace

import numpy as np
import torch
from torch.nn import functional as F

from salt_client.defenses.channel_pruning import ChannelPruning
from salt_client.nn.feature_maps import convert_to_maps
from salt_client.training.preparation import RunContext
from salt_common.utils.typing import Floats, Indices


def attach_channel_pruning(run: RunContext) -> RunContext:
    """Return `run` with the pruning that its recipe requests. A continued adapter keeps its own channels."""
    defenses = run.channel.defenses
    if not run.recipe.pruned_fraction or any(isinstance(defense, ChannelPruning) for defense in defenses):
        return run
    indices, features = run.sample_head_features()
    pixels = run.splits.images[indices]
    scores = score_channels(convert_to_maps(features, pixels.shape[1:3]), pixels, run.splits.labels[indices])
    is_kept = scores.argsort().argsort() >= int(run.recipe.pruned_fraction * len(scores))
    pruning = ChannelPruning(tuple(is_kept.tolist()), has_tokens=features.ndim == 3)
    channel = replace(run.channel, defenses=(*defenses, pruning))
    return replace(run, tail_client=replace(run.tail_client, channel=channel))


def score_channels(maps: Floats, pixels: np.ndarray, labels: Indices) -> Floats:
    """Return each channel's share of the information about `labels`, minus its share of that about `pixels`.

    The first is the fraction of the variance of the channel's spatial mean that the class explains. The second is its
    squared correlation with the colors at the same position. This replaces the filter network that DISCO trains.
    """
    activations = torch.from_numpy(maps)
    pooled = _standardize_columns(activations.mean((2, 3)))
    indicators = F.normalize(F.one_hot(torch.from_numpy(labels).long()).float(), dim=0)
    label_information = (indicators.T @ pooled).square().sum(0)
    colors = F.interpolate(torch.from_numpy(pixels).permute(0, 3, 1, 2).float(), maps.shape[2:], mode="area")
    color_rows, activation_rows = (_standardize_columns(x.movedim(1, -1).flatten(0, 2)) for x in (colors, activations))
    pixel_information = (color_rows.T @ activation_rows).square().sum(0)
    return (F.normalize(label_information, p=1, dim=0) - F.normalize(pixel_information, p=1, dim=0)).numpy()


def _standardize_columns(rows: torch.Tensor) -> torch.Tensor:
    return F.normalize(rows - rows.mean(0), dim=0)
