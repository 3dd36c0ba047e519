"""Computes the predictions of several clients together, so that none can fail another's call."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from salt_common.protocol.tensors import Sample, join_samples
from salt_common.utils.typing import Floats
from salt_server.runtime.executor import to_floats
from salt_server.runtime.route import Route


@dataclass(frozen=True)
class Prediction:
    """The input of one prediction. It shares a dynamic batch only with those of the same split and precision.

    Args:
        route: The decoder and the split that compute it.
        sample: The untrusted input.
        exact: Whether to compute in float32.
    """

    route: Route
    sample: Sample
    exact: bool


class PredictionResult(NamedTuple):
    """The logits of one sample, and the time that its whole batch took."""

    logits: Floats
    decoder_seconds: float
    tail_seconds: float


Outcome = PredictionResult | Exception


def compute_predictions(predictions: Sequence[Prediction], record_batch_size: Callable[[int], None]) -> list[Outcome]:
    """Return the result or the exception of each prediction."""
    indices_by_tail = defaultdict(list)
    for index, prediction in enumerate(predictions):
        indices_by_tail[prediction.route.split.tail, prediction.exact].append(index)
    outcomes: dict[int, Outcome] = {}

    def compute_or_bisect(indices: list[int]) -> None:
        """Bisect a batch that is too large, or that fails, as it does on a malformed sample or a lack of memory."""
        if len(indices) <= predictions[indices[0]].route.split.dynamic_batch_size:
            try:
                outcomes.update(_compute_batch({index: predictions[index] for index in indices}))
                record_batch_size(len(indices))
                return
            except Exception as error:
                if len(indices) == 1:
                    outcomes[indices[0]] = error
                    return
        compute_or_bisect(indices[: len(indices) // 2])
        compute_or_bisect(indices[len(indices) // 2 :])

    for indices in indices_by_tail.values():
        compute_or_bisect(indices)
    return [outcomes[index] for index in range(len(predictions))]


def _compute_batch(predictions: dict[int, Prediction]) -> dict[int, PredictionResult]:
    start_time = time.perf_counter()
    indices_by_route = defaultdict(list)
    for index, prediction in predictions.items():
        indices_by_route[prediction.route].append(index)
    batches = [
        to_floats(route.decode(join_samples([predictions[index].sample for index in indices], route.input_shape)))
        for route, indices in indices_by_route.items()
    ]
    features = batches[0] if len(batches) == 1 else np.concatenate(batches)
    decoded_time = time.perf_counter()
    logits = prediction.route.split.tail.predict(features, exact=prediction.exact, allow_int8=True)
    seconds = (decoded_time - start_time, time.perf_counter() - decoded_time)
    ordered_indices = (index for indices in indices_by_route.values() for index in indices)
    return {index: PredictionResult(row[None], *seconds) for index, row in zip(ordered_indices, logits, strict=True)}
