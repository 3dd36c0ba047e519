"""The result of a training run, as data. `salt_client.reporting` renders it."""

from dataclasses import asdict, dataclass, field

import numpy as np
from numpy.typing import NDArray

from salt_client.artifacts.adapter import SavedAdapter
from salt_client.defenses.accounting import PrivacyGuarantee
from salt_client.evaluation.accuracy import compute_wilson_interval
from salt_client.evaluation.comparison import Comparison
from salt_client.evaluation.latency import Latency
from salt_client.evaluation.rate_curve import RatePoint
from salt_common.data.class_balance import divide_class_counts
from salt_common.utils.typing import Indices


@dataclass(frozen=True)
class Accuracy:
    """Accuracies on the test split, as fractions. All that use the server are measured over the same channel.

    Attributes:
        original: The model as served, or None if it lacks a class of the data set.
        untrained: The readout only, with no adapter.
        adapted: The saved model.
        balanced: The mean of the per-class accuracies of the saved model.
        device_only: The classifier that answers with no server.
    """

    original: float | None
    untrained: float
    adapted: float
    balanced: float
    device_only: float


@dataclass(frozen=True)
class TrainingStats:
    """The cost of the gradient steps and of the work done for them. Evaluation is excluded."""

    samples: int
    seconds: float
    epochs: int
    bytes_up: int
    bytes_down: int


@dataclass(frozen=True)
class EpochMetrics:
    """The losses and the validation accuracy after one epoch."""

    training_loss: float
    validation_loss: float
    validation_accuracy: float


@dataclass(frozen=True)
class DropRatePoint:
    """The test accuracies of the readout only (`untrained`) and of the saved model (`adapted`) at one drop rate."""

    drop_rate: float
    untrained: float
    adapted: float


@dataclass(frozen=True)
class RateCurves:
    """Test accuracy against the size of a prediction.

    Attributes:
        transform: The saved model, at its own quantization step and at others.
        webp: The model as served with the readout only, on WebP files of several resolutions and qualities.
        image_count: The number of test images of each point.
    """

    transform: tuple[RatePoint, ...]
    webp: tuple[RatePoint, ...]
    image_count: int


@dataclass(frozen=True)
class Misclassification:
    """A misclassified test image, with its true `label` and the `probability` of the `predicted` class."""

    name: str
    pixels: NDArray[np.uint8] = field(repr=False)
    label: str
    predicted: str
    probability: float


@dataclass(frozen=True)
class TrainingResult:
    """The trained adapter, and everything that the run measured.

    Attributes:
        adapter: The selected model: a readout, with an adapter if it beat the readout only.
        recipe: The name of the recipe.
        data: The name of the data set.
        images: The number of images in the "train", "validation" and "test" splits.
        warnings: The problems in the data set, such as unreadable files.
        accuracy: The test accuracies.
        comparison: The paired test of the saved model against the readout only.
        calibration_error: The saved model's expected calibration error on the test images, over ten bins.
        unknown_fraction: The fraction of the test images that the saved model marks as unknown.
        decision: The explanation of the model selection.
        training: The cost of training.
        latency: The time of each stage of a training step, or None if `epochs` was 0.
        history: The metrics of each epoch.
        prediction_bytes: The mean size of the saved model's whole request for a test image.
        device_mac_fraction: The multiply-adds of one prediction on the device, over the whole model's.
            None with a custom head, or with a server that reports none.
        drop_rate_curve: The accuracy at several drop rates. Empty under noise, or with a transform for no drops.
        rate_curves: The accuracy at several sizes, or None under drops, and unless the run has fitted a transform.
        confusion: Test image counts by true class (rows) and predicted class. The last column counts other classes.
        misclassifications: The most confident misclassifications.
        fisher_information: What a prediction reveals about a pixel, or None unless noise is the only defense.
    """

    adapter: SavedAdapter
    recipe: str
    data: str
    images: dict[str, int]
    warnings: tuple[str, ...]
    accuracy: Accuracy
    comparison: Comparison
    calibration_error: float
    unknown_fraction: float
    decision: str
    training: TrainingStats
    latency: Latency | None
    history: tuple[EpochMetrics, ...]
    prediction_bytes: float
    device_mac_fraction: float | None
    drop_rate_curve: tuple[DropRatePoint, ...]
    rate_curves: RateCurves | None
    confusion: Indices
    misclassifications: tuple[Misclassification, ...]
    fisher_information: float | None = None

    @property
    def intervals(self) -> dict[str, tuple[float, float] | None]:
        """The 95% Wilson interval of each accuracy, or None where that accuracy is None."""
        return {
            name: None if value is None else compute_wilson_interval(value, self.images["test"])
            for name, value in asdict(self.accuracy).items()
            if name != "balanced"  # not a binomial proportion
        }

    @property
    def per_class(self) -> dict[str, float | None]:
        """The test accuracy of the saved model for each class, or None for a class with no test image."""
        return divide_class_counts(self.adapter.classes, self.confusion.diagonal(), self.confusion.sum(axis=1))

    @property
    def guarantee(self) -> PrivacyGuarantee | None:
        """The differential privacy of one prediction, or None if the channel adds no noise."""
        return self.adapter.channel.compute_privacy_guarantee(self.adapter.model.feature_norm, self.fisher_information)
