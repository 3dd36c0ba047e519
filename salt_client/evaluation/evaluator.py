"""Scores a readout on labeled images, through the remote tail. Training, `evaluate` and `audit` all use it."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from salt_client.data.preparation import DataSplits
from salt_client.evaluation.predictions import Predictions
from salt_client.remote.backend import CallOptions
from salt_client.remote.concurrency import map_concurrently
from salt_client.remote.head import BatchFunction
from salt_client.remote.readout import Readout, reads_statistics
from salt_client.remote.statistics import FeatureStatistics
from salt_client.remote.tail_client import TailClient
from salt_client.remote.transform import Transform
from salt_client.remote.transform_client import attach_transform
from salt_common.data.class_names import require_names
from salt_common.utils.metrics import CallMetrics
from salt_common.utils.progress import Progress, ignore_progress
from salt_common.utils.typing import Floats, Indices

T = TypeVar("T")

_MAX_BATCH_ELEMENTS = 1 << 20
_MAX_BATCH_SIZE = 128
_CONCURRENT_BATCH_COUNT = 3


@dataclass(frozen=True)
class Evaluator:
    """Sends the features of images through the tail, and compares a readout's predictions with their labels.

    Attributes:
        tail_client: The client, with its codec, drops and defenses.
        splits: The images and their labels.
        compute_head_features: Maps image indices to the head's output. It is called from several threads.
        progress: The progress callback.
        balanced: Whether predictions give every class the same weight.
        limit_threads: Returns a context for the concurrent calls of a pass, if they need a thread limit.
        call_metrics: Receives the metrics of each call, unless it is None.
        adapt: Maps the head's output to the features to send.
        statistics: Describes the head's output, for the readouts that read that.
        hides_labels: Whether images are sent in an order that is independent of their classes.
    """

    tail_client: TailClient
    splits: DataSplits
    compute_head_features: Callable[[Indices], Floats]
    progress: Progress = ignore_progress
    balanced: bool = False
    limit_threads: Callable[[], AbstractContextManager[Any]] = nullcontext
    call_metrics: list[CallMetrics] | None = None
    adapt: BatchFunction = np.asarray
    statistics: FeatureStatistics | None = None
    hides_labels: bool = False

    def compute_features(self, indices: Indices) -> Floats:
        """Return the features to send for the images at `indices`."""
        return self.adapt(self.compute_head_features(indices))

    def predict(self, readout: Readout, indices: Indices, stage: str | None = None) -> Predictions:
        """Return the predictions of `readout` for the images at `indices`. Progress is reported if `stage` is given."""
        logit_count = len(self.tail_client.model_info.classes)
        evaluator = self if reads_statistics(readout, logit_count) else replace(self, statistics=None)
        return self.apply_readout(readout, evaluator.compute_readout_inputs(indices, stage), indices)

    def compute_readout_inputs(self, indices: Indices, stage: str | None = None) -> Floats:
        """Return `append_statistics` for the images at `indices`. Every call drops the same elements."""

        def compute_batch(head_features: Floats, options: CallOptions) -> Floats:
            logits, _ = self.tail_client.forward(self.adapt(head_features), options)
            return self.append_statistics(logits, head_features)

        input_count = len(self.tail_client.model_info.classes) + (self.statistics.count if self.statistics else 0)
        order = self.select_order(indices)
        batches = self.map_batches(compute_batch, indices[order], stage)
        return np.concatenate([np.empty((0, input_count), np.float32), *batches])[np.argsort(order)]

    def select_order(self, indices: Indices) -> Indices:
        """Return the permutation in which to send the images at `indices`, which are often grouped by class."""
        if self.hides_labels:
            return np.argsort(self.splits.images.digests[indices], kind="stable")
        return np.arange(len(indices))

    def append_statistics(self, logits: Floats, head_features: Floats) -> Floats:
        """Return each sample's logits, followed by its statistics if this evaluator has any."""
        return np.concatenate([logits, self.statistics(head_features)], axis=1) if self.statistics else logits

    def measure_request_size(self, indices: Indices) -> float:
        """Return the mean bytes of a whole prediction request for the images at `indices`. Nothing is sent."""
        batches = self.map_batches(
            lambda features, _: self.tail_client.measure_request_sizes(self.adapt(features)), indices
        )
        return sum(map(sum, batches)) / len(indices)

    def map_batches(
        self,
        function: Callable[[Floats, CallOptions], T],
        indices: Indices,
        stage: str | None = None,
        *,
        requires_grad: bool = False,
    ) -> list[T]:
        """Return `function(head_features, options)` for each batch of the images at `indices`, concurrently."""
        batch_size = self._select_batch_size()

        def map_batch(start: int) -> T:
            options = CallOptions(requires_grad, seed=start)
            if self.call_metrics is not None:
                self.call_metrics.append(options.metrics)
            return function(self.compute_head_features(indices[start : start + batch_size]), options)

        results = []
        with self.limit_threads():
            for result in map_concurrently(map_batch, range(0, len(indices), batch_size), _CONCURRENT_BATCH_COUNT):
                results.append(result)
                if stage:
                    self.progress(stage, min(len(results) * batch_size, len(indices)), len(indices))
        return results

    def apply_readout(self, readout: Readout, inputs: Floats, indices: Indices) -> Predictions:
        """Return the predictions of `readout` for `inputs`, which are those of the images at `indices`."""
        return Predictions(readout(inputs), self.map_labels(readout)[indices], self.balanced)

    def map_labels(self, readout: Readout) -> Indices:
        """Return the index in `readout.classes` of every image's class. Raise InputError if it lacks a class."""
        if readout.classes == self.splits.classes:
            return self.splits.labels
        return np.array(require_names(self.splits.classes, readout.classes, "The readout"))[self.splits.labels]

    def replace_channel(self, **changes: Any) -> "Evaluator":
        """Return a copy in which `changes` replace fields of the client's `Channel`."""
        channel = replace(self.tail_client.channel, **changes)
        return replace(self, tail_client=replace(self.tail_client, channel=channel))

    def replace_transform(self, transform: Transform | None) -> "Evaluator":
        """Return a copy whose client has `transform`, or none."""
        return replace(self, tail_client=attach_transform(self.tail_client, transform))

    def _select_batch_size(self) -> int:
        model_info = self.tail_client.model_info
        sample_size = max(math.prod(model_info.feature_shape), math.prod(model_info.preprocessing.input_size) // 4)
        return min(max(_MAX_BATCH_ELEMENTS // sample_size, 1), _MAX_BATCH_SIZE, model_info.max_batch)


def subsample_evenly(indices: Indices, max_count: int) -> Indices:
    """Return at most `max_count` evenly spaced elements of `indices`."""
    return indices[np.linspace(0, len(indices) - 1, min(max_count, len(indices))).round().astype(int)]
