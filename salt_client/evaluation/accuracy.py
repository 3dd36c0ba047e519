"""Measures the accuracy of a saved adapter, or of the model as served, on held-out images."""

import logging
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from salt_client.artifacts.adapter import SavedAdapter
from salt_client.data.preparation import DataSplits, prepare_test_split
from salt_client.evaluation.evaluator import Evaluator
from salt_client.inference.compatibility import retarget_adapter
from salt_client.inference.predictor import Predictor
from salt_client.inference.split_model import SplitModel
from salt_client.remote.readout import SubsetReadout
from salt_common.data.class_balance import compute_balanced_accuracy, compute_class_accuracies
from salt_common.data.class_names import match_names, require_names
from salt_common.data.dataset import Dataset
from salt_common.data.loading import DataSource, load_dataset
from salt_common.errors import InputError
from salt_common.utils.progress import Progress, ignore_progress
from salt_common.utils.typing import Floats, Indices

log = logging.getLogger(__name__)

_MAX_LISTED_CLASSES = 12
_Z_SCORE_95 = 1.96


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`. Accuracies are fractions.

    Attributes:
        accuracy: The accuracy over all test images.
        samples: The number of test images.
        interval: The 95% Wilson interval of `accuracy`.
        loss_rate: The simulated drop rate.
        noise: The standard deviation of the privacy noise.
        training_images_excluded: False for an export, which cannot identify them, and None without an adapter.
        balanced_accuracy: The mean of `per_class`.
        per_class: The accuracy of each class, or None for a class with no test image.
    """

    accuracy: float
    samples: int
    interval: tuple[float, float]
    loss_rate: float
    noise: float
    training_images_excluded: bool | None
    balanced_accuracy: float
    per_class: dict[str, float | None]


def evaluate(
    model: SplitModel,
    data: DataSource,
    adapter: SavedAdapter | None = None,
    *,
    classes: Sequence[str] | None = None,
    loss_rate: float | None = None,
    allow_model_change: bool = False,
    allow_clean_features: bool = False,
    progress: Progress = ignore_progress,
) -> Evaluation:
    """Measure accuracy on the test split of `data`, with the defenses that a `Predictor` applies.

    Args:
        model: The connected model.
        data: The data set, in any form that `train` accepts.
        adapter: The adapter to evaluate. None evaluates the model as served.
        classes: The classes to use. The default is those that `data` and `adapter` have in common.
        loss_rate: The simulated drop rate. The default is the adapter's, or without an adapter the connection's.
        allow_model_change: Whether to measure `adapter` on the version that `SplitModel.select_for_model_change`
            returns, instead of the one that it was trained for.
        allow_clean_features: See `Predictor`.
        progress: A callback that receives the stage, its completed units and its total units.

    Returns:
        The overall and per-class accuracies, without the images that `adapter` was trained or validated on.

    Raises:
        InputError: The data set is invalid, has a class that the adapter or the model lacks, or has no test image.
        ModelMismatchError: `adapter` was trained for another model, or with `allow_model_change` cannot run on it.
        ServerError: The server rejected a call, or was unreachable for longer than the retry timeout.
    """
    if allow_model_change:
        if adapter is None:
            raise InputError("--allow-model-change measures an adapter on another version. Give --adapter too.")
        model = model.select_for_model_change(adapter)
        adapter = retarget_adapter(adapter, model.description)
        log.info("Measuring %s on %s.", adapter.name, model.description.model_version)
    predictor = Predictor(model, adapter, allow_clean_features=allow_clean_features)
    if loss_rate is None:
        loss_rate = (adapter.channel if adapter else model.tail_client.channel).loss_rate
    rescale = bool(adapter and adapter.channel.rescale)
    dataset = load_evaluation_dataset(data, classes, adapter)
    if adapter:
        require_names(dataset.classes, predictor.readout.classes, adapter.name)
    else:
        model = model.adopt_class_names(dataset.classes)
        predictor.readout = SubsetReadout.identity(model.classes)
        require_names(dataset.classes, model.classes, model.description.model, "Train an adapter, and give --adapter.")
    preprocessing = predictor.preprocessing.fit_white_levels((dataset.test or dataset.train).images)
    with prepare_test_split(dataset, preprocessing, _get_training_digests(adapter), progress) as splits:
        evaluator = create_predictor_evaluator(predictor, splits, progress).replace_channel(
            loss_rate=loss_rate, rescale=rescale
        )
        predictions = evaluator.predict(predictor.readout, splits.test, "Testing")
    labels = splits.labels[splits.test]
    per_class = compute_class_accuracies(predictions.is_correct, labels, dataset.classes)
    if adapter and classes is None:
        indices = match_names(adapter.classes, dataset.classes)
        per_class |= {name: None for name, index in zip(adapter.classes, indices, strict=True) if index is None}
    return Evaluation(
        accuracy=predictions.accuracy,
        samples=len(labels),
        interval=compute_wilson_interval(predictions.accuracy, len(labels)),
        loss_rate=loss_rate,
        noise=predictor.tail_client.channel.noise,
        training_images_excluded=len(adapter.training_digests) > 0 if adapter else None,
        balanced_accuracy=compute_balanced_accuracy(predictions.is_correct, labels),
        per_class=per_class,
    )


def create_predictor_evaluator(
    predictor: Predictor, splits: DataSplits, progress: Progress = ignore_progress
) -> Evaluator:
    """Return an evaluator that uses the preprocessing, the head, the adapter and the client of `predictor`."""

    def compute_head_features(indices: Indices) -> Floats:
        return predictor.compute_head_features(splits.images[indices])

    statistics = predictor.device_model.statistics if predictor.device_model else None
    return Evaluator(
        predictor.tail_client,
        splits,
        compute_head_features,
        progress,
        adapt=predictor.adapt,
        statistics=statistics,
        hides_labels=predictor.hides_labels,
    )


def load_evaluation_dataset(data: DataSource, classes: Sequence[str] | None, adapter: SavedAdapter | None) -> Dataset:
    """Load `classes` of `data`. If `classes` is None, load those that `adapter` has, or all without an adapter."""
    dataset = load_dataset(data, classes)
    if not adapter or classes is not None:
        return dataset
    indices = match_names(adapter.classes, dataset.classes)
    common_classes = [dataset.classes[index] for index in indices if index is not None]
    if not common_classes:
        return dataset
    excluded_classes = sorted(set(dataset.classes) - set(common_classes))
    if excluded_classes:
        names = ", ".join(excluded_classes[:_MAX_LISTED_CLASSES])
        suffix = ", ..." if len(excluded_classes) > _MAX_LISTED_CLASSES else ""
        log.info("Excluding the classes that the adapter does not have (%d): %s", len(excluded_classes), names + suffix)
    return dataset.select(common_classes)


def compute_wilson_interval(accuracy: float, sample_count: int) -> tuple[float, float]:
    """Return the 95% Wilson score interval of an accuracy that was measured on `sample_count` images."""
    weight = _Z_SCORE_95**2 / sample_count
    center = (accuracy + weight / 2) / (1 + weight)
    half_width = math.sqrt(weight * accuracy * (1 - accuracy) + weight**2 / 4) / (1 + weight)
    return max(center - half_width, 0.0), min(center + half_width, 1.0)


def _get_training_digests(adapter: SavedAdapter | None) -> Collection[int] | None:
    """Return the digests of the adapter's training images, or None if they are unknown, as for an export."""
    if adapter is None:
        return ()
    return adapter.training_digests.tolist() or None
