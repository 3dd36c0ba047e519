"""Runs one cell, from its data set to its raw results."""

import functools
import time
from dataclasses import replace
from typing import Any

import numpy as np

import salt_client
from experiments.cells import USER_CLASSES, Cell, Profile
from experiments.estimates import RECORDED_ATTACKS
from experiments.methods import Fitted, apply_method
from experiments.results import Source
from experiments.strips import encode_strip
from salt_client import Predictor
from salt_client.auditing.context import create_attack_context
from salt_client.auditing.runner import run_attacks
from salt_client.channel import Channel
from salt_client.data.preparation import DataSplits, prepare_data_splits
from salt_client.evaluation.accuracy import create_predictor_evaluator
from salt_common.channel.bandwidth_model import PAPER_BANDWIDTH
from salt_common.data.dataset import Dataset, select_holdout_mask
from salt_common.data.loading import load_dataset
from salt_common.nn.devices import select_device
from salt_common.utils.progress import ignore_progress

_EXAMPLE_COUNT = 4
_EXAMPLE_CHANNEL = 16
_STATISTICS_IMAGE_COUNT = 256


def measure(cell: Cell, profile: Profile, source: Source, address: str) -> dict[str, Any]:
    """Fit and test the method of `cell` against the server at `address`, and return the raw result."""
    dataset = _load_subset(source.data, cell.all_classes, profile.images)
    channel = Channel(cell.loss_rate, cell.noise)
    pace = PAPER_BANDWIDTH if cell.paced else None
    with (
        salt_client.connect(address, channel=channel, pace=pace) as model,
        prepare_data_splits(dataset, model.description.preprocessing, ignore_progress) as splits,
    ):
        fitted = apply_method(cell, model, source.model, dataset, splits, profile.epochs[cell.data])
        result = _measure_accuracy(fitted.predictor, splits) | {"training_images": len(splits.train)} | fitted.metadata
        if cell.attacked:
            return result | _run_inversion_attacks(fitted, splits, profile.attack_steps)
        if cell.method in ("original", "residual") and cell.split == Cell.split:
            return result | _describe_feature_maps(fitted.predictor, splits)
        return result


@functools.cache
def _load_subset(data: str, all_classes: bool, max_image_count: int | None) -> Dataset:
    dataset = load_dataset(data)
    dataset = dataset if all_classes else dataset.select(dataset.classes[:USER_CLASSES])
    if max_image_count is None or max_image_count >= len(dataset.train):
        return dataset
    return replace(
        dataset,
        train=dataset.train[~select_holdout_mask(dataset.train.labels, 1 - max_image_count / len(dataset.train))],
    )


def _measure_accuracy(predictor: Predictor, splits: DataSplits) -> dict[str, Any]:
    start_time = time.perf_counter()
    predictions = create_predictor_evaluator(predictor, splits).predict(predictor.readout, splits.test)
    seconds = time.perf_counter() - start_time
    return {"accuracy": predictions.accuracy, "test_images": len(splits.test), "test_seconds": seconds}


def _describe_feature_maps(predictor: Predictor, splits: DataSplits) -> dict[str, Any]:
    """Describe the features before drops. `spread` is 1 for uniform energy, and 1/n if one of n cells has all."""
    features = predictor.compute_features(splits.images[splits.test[:_STATISTICS_IMAGE_COUNT]])
    energy = np.square(features, dtype=np.float64).reshape(*features.shape[:2], -1)
    maps = energy[energy.any(axis=2)]
    example_maps = features[:_EXAMPLE_COUNT, _EXAMPLE_CHANNEL : _EXAMPLE_CHANNEL + 1]
    low, high = (extreme(example_maps, axis=(2, 3), keepdims=True) for extreme in (np.min, np.max))
    return {
        "rms": float(np.sqrt(energy.mean())),
        "spread": float((maps.mean(axis=1) ** 2 / np.square(maps).mean(axis=1)).mean()),
        "maps": encode_strip((example_maps - low) / (high - low + 1e-12)),
    }


def _run_inversion_attacks(fitted: Fitted, splits: DataSplits, step_count: int) -> dict[str, Any]:
    feature_shape = fitted.predictor.tail_client.model_info.feature_shape
    context = create_attack_context(
        fitted.predictor, splits, feature_shape, step_count=step_count, device=select_device()
    )
    if fitted.transmission_stats:
        attacks = run_attacks(replace(context, transmission_stats=fitted.transmission_stats), RECORDED_ATTACKS)
    else:  # an untrained method has no adapter and no training traffic
        attacks = run_attacks(replace(context, adapted=context.unadapted), ("paper", "knows_noise"))
    strongest = max(attacks.values(), key=lambda attack: attack.metrics.ssim)
    return {
        "ssim": {name: attack.metrics.ssim for name, attack in attacks.items()},
        "floor_ssim": context.task.score_mean_image_baseline().ssim,
        "rebuilt": {
            "paper": encode_strip(attacks["paper"].metrics.examples[:_EXAMPLE_COUNT]),
            "strongest": encode_strip(strongest.metrics.examples[:_EXAMPLE_COUNT]),
        },
    }
