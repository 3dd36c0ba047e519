"""Measures the time and the traffic of training steps."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from salt_client.data.image_store import ImageStore
from salt_client.evaluation.latency import Latency, summarize_latency
from salt_client.inference.split_model import SplitModel
from salt_client.nn.readout import SubsetReadoutModule
from salt_client.remote.readout import SubsetReadout
from salt_client.remote.tail_client import TailClient
from salt_client.training.factory import create_feature_cache, create_tail_client, create_trainer
from salt_client.training.recipe import DEFAULT, Recipe
from salt_client.training.result import TrainingStats
from salt_client.training.settings import Measurements, TrainingSettings, resolve_settings
from salt_client.training.trainer import SEQUENTIAL_STEP_COUNT, TrainingCost, TrainingData
from salt_client.transport.link_probe import probe_link
from salt_common.channel.bandwidth_model import PAPER_BANDWIDTH
from salt_common.data.dataset import Dataset, DataSplit
from salt_common.data.loading import DataSource, load_dataset
from salt_common.data.synthetic import create_synthetic_images
from salt_common.utils.metrics import CallMetrics
from salt_common.utils.progress import Progress, ignore_progress
from salt_common.utils.validation import check_range

_DEFAULT_IMAGE_COUNT = 25_000
_MAX_DISTINCT_IMAGES = 32
_PROBE_SECONDS = 0.2
_PROBE_TRAFFIC_FRACTION = 0.1
_MAX_PROBE_BYTES = 16 << 20


def measure_latency(
    model: SplitModel,
    data: DataSource = None,
    *,
    recipe: Recipe = DEFAULT,
    steps: int = 12,
    bandwidth: float = PAPER_BANDWIDTH,
    progress: Progress = ignore_progress,
) -> Latency:
    """Time training steps on synthetic images of the model's input size, and measure the link.

    Args:
        model: The connected model.
        data: Only its number of images is used, to choose the batch size. None stands for a large data set.
        recipe: The recipe whose steps are timed.
        steps: The number of steps to time, after one step of warm-up.
        bandwidth: The modeled link's rate, in Mbit/s.
        progress: A callback, `progress(stage, done, total)`.

    Raises:
        InputError: `steps` is below 1, or `data` cannot be read.
    """
    check_range("steps", steps, 1)
    sequential_recipe = replace(recipe, pipeline_depth=1, epochs=1, check_gradients=False)
    settings = resolve_settings(
        sequential_recipe, model.tail_client.channel, model.description, _count_images(data), Measurements(), seed=0
    )
    tail_client = create_tail_client(model, settings)
    dataset = _create_synthetic_dataset(model, min(settings.batch_size, _MAX_DISTINCT_IMAGES))
    indices = np.resize(np.arange(len(dataset.train)), settings.batch_size * (steps + 1))
    with (
        closing(ImageStore(dataset, model.description.preprocessing)) as images,
        closing(create_feature_cache(model, images, settings, settings.seed)) as feature_cache,
    ):
        training_data = TrainingData(feature_cache, indices, images.labels)
        readout = SubsetReadoutModule(SubsetReadout.identity(model.classes))
        trainer = create_trainer(model, tail_client, training_data, readout, settings)
        trainer.train_epoch(0, lambda _stage, *counts: progress("Timing training steps", *counts))
    timed_steps = trainer.cost.step_metrics[1:]
    return compute_latency_report(
        timed_steps, settings, tail_client, bandwidth, max_probe_bytes=math.inf, probe_seconds=_PROBE_SECONDS
    )


def compute_latency_report(
    step_metrics: Sequence[CallMetrics],
    settings: TrainingSettings,
    tail_client: TailClient,
    bandwidth: float,
    *,
    max_probe_bytes: float | None = None,
    probe_seconds: float = 0.0,
) -> Latency:
    """Probe the link, and summarize `step_metrics`. `max_probe_bytes` defaults to a fraction of their traffic."""
    if max_probe_bytes is None:
        traffic_bytes = sum(step.bytes_up + step.bytes_down for step in step_metrics)
        max_probe_bytes = min(_PROBE_TRAFFIC_FRACTION * traffic_bytes, _MAX_PROBE_BYTES)
    link_estimate, probe_bytes = probe_link(tail_client.transport.time_echo, max_probe_bytes, probe_seconds)
    return summarize_latency(
        step_metrics,
        step_metrics if settings.pipeline_depth == 1 else step_metrics[:SEQUENTIAL_STEP_COUNT],
        feature_shape=tail_client.model_info.feature_shape,
        batch_size=settings.batch_size,
        bandwidth=bandwidth,
        emulated_rate=tail_client.transport.pace,
        link_estimate=link_estimate,
        probe_bytes=probe_bytes,
    )


def sum_training_stats(cost: TrainingCost, tail_client: TailClient, epoch_count: int) -> TrainingStats:
    """Return the totals of `cost`, including the samples and the traffic of the client's gradient verifier."""
    calls = [*cost.setup_metrics, *cost.step_metrics]
    sample_count = cost.sample_count
    if tail_client.verifier:
        calls.append(tail_client.verifier.metrics)
        sample_count += tail_client.verifier.gradient_sample_count
    return TrainingStats(
        samples=sample_count,
        seconds=cost.seconds,
        epochs=epoch_count,
        bytes_up=sum(call.bytes_up for call in calls),
        bytes_down=sum(call.bytes_down for call in calls),
    )


def _create_synthetic_dataset(model: SplitModel, image_count: int) -> Dataset:
    images = create_synthetic_images(image_count, model.description.preprocessing.input_size[1:])
    return Dataset("synthetic images", model.classes, DataSplit(images, np.arange(image_count) % len(model.classes)))


def _count_images(data: DataSource) -> int:
    if data is None:
        return _DEFAULT_IMAGE_COUNT
    dataset = load_dataset(data)
    return max(len(dataset.train), len(dataset.test), 1)
