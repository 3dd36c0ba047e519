"""The final settings of a run, and every automatic rule that derives them from a recipe.

Checkpoints store the result, so a change to a rule does not affect a run that is in progress.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from pydantic import Field

from salt_client.channel import Channel
from salt_client.defenses.norms import compute_feature_rms
from salt_client.evaluation.significance import SELECTION_VERSION
from salt_client.training.input_normalization import Normalization
from salt_client.training.recipe import DEFAULT, Count, Fraction, NonNegativeInt, PositiveFloat, Recipe
from salt_common.codecs.base import COMPACT, Codec, Codecs
from salt_common.errors import InputError, LimitError
from salt_common.protocol.model_info import ModelInfo

# Resource bounds.
MAX_BATCH_ELEMENTS = 1 << 21  # the memory of a step with large features
EPOCHS_PER_VIEW = 4  # the head then runs for a quarter of the samples
MAX_VIEW_COUNT = 6  # the size of the feature cache
MIN_DISTILLATION_EPOCHS = 5  # in a shorter run, the teacher pass would be over a fifth of the uploads
MAX_TRANSFORM_EPOCHS = 16  # the time of a run whose tail, after an early split, is most of the model
SURROGATE_EPOCH_DIVISOR = 3  # the time of surrogate pretraining, relative to a run without noise

# benchmarks/rules.py ablates the rules below on two data sets. docs/benchmarks.md has the results.

# Large batches amortize the round trip and the optimizer's step, but give a small data set too few steps.
LARGE_DATASET_SIZE = 5000
LARGE_BATCH_SIZE = 128
SMALL_BATCH_SIZE = 32

# Small data sets need more epochs than large ones can afford: 24 at 1,000 images, and 11 at 25,000.
EPOCH_SCALE = 135

# Short runs need a high learning rate. In long runs of a ResNet-18, that rate and CutMix together cost a point.
LEARNING_RATE_SCALE = 0.45
MAX_LEARNING_RATE = 0.04
CUT_MIX_IMAGE_LIMIT = 5000

# Without drops or noise an adapter gains a few points, which fewer validation images cannot show.
TRANSFORM_VALIDATION_COUNT = 250

# Dropped elements leave bytes for signed features and finer gradients, and make the logits noisy.
HEAVY_DROP_RATE = 0.5
HEAVY_DROP_TEMPERATURE_FACTOR = 1.5

# Only under this much noise, relative to the features' RMS, is the tail linear enough for the surrogate.
HEAVY_NOISE_RATIO = 3.0

# Through a bottleneck the features dominate the noise of the logits, if the loss demands margins that are large enough.
BOTTLENECK_TEMPERATURE_FACTOR = 3.0
# The remote epoch only corrects the surrogate's error. A short run's learning rate would undo the pretraining.
BOTTLENECK_LEARNING_RATE_FACTOR = 0.5


@dataclass(frozen=True)
class Measurements:
    """What the baseline shows about the data. The defaults describe a run without a baseline.

    Attributes:
        subset_readout: Whether a subset of the logits is their best readout, and not a fitted linear map.
        normalization: The contrast normalization, if it improves the readout significantly.
        is_flip_invariant: Whether horizontal flips preserve accuracy. False if that was not tested.
        has_transform: Whether the run has a transform.
        has_bottleneck: Whether the run has a bottleneck before its noise.
        quantization_step: The step of that transform, if the run has fitted it.
        new_fraction: The fraction of the training images that are new to the adapter that the run continues, or None.
    """

    subset_readout: bool = True
    normalization: Normalization | None = None
    is_flip_invariant: bool = False
    has_transform: bool = False
    has_bottleneck: bool = False
    quantization_step: float | None = None
    new_fraction: float | None = None


@dataclass(frozen=True)
class SurrogateSchedule:
    """The fields of `TrainingSettings` that have other values during surrogate pretraining."""

    epochs: Count
    learning_rate: PositiveFloat
    view_count: NonNegativeInt
    cut_mix: bool


@dataclass(frozen=True, kw_only=True)
class TrainingSettings(Recipe):
    """A recipe with every automatic rule applied. The field names are the keys in adapter.json and in checkpoints.

    Attributes:
        seed: The seed of all randomness except the privacy noise.
        drop_rate: The channel's drop rate.
        view_count: The number of fixed augmentations of each image that the epochs cycle through. 0 is none.
        flip: Whether half of the augmented images are flipped horizontally.
        cut_mix: Whether half of the batches use CutMix.
        balance_classes: Whether every class has the same total weight in the loss.
        subset_readout: Whether the adapter trains with a subset of the logits, and not with a linear readout.
        normalization: The contrast normalization of the images, if any.
        surrogate_schedule: The schedule of surrogate pretraining, if any.
        selection_version: The version of the significance test that selects the baseline.
        quantization_step: The step of the transform that the adapter trains through, if the run has fitted it.
        is_split_early: Whether `split`, which is the run's, was selected to limit the device's compute.
    """

    learning_rate: PositiveFloat = field()  # field() removes the inherited default
    batch_size: Count = field()
    epochs: NonNegativeInt = field()
    bottleneck: bool = False  # for stored settings that lack the key
    erase_pixels: bool = False
    seed: NonNegativeInt
    drop_rate: Fraction
    view_count: NonNegativeInt
    flip: bool
    cut_mix: bool
    balance_classes: bool
    subset_readout: bool
    normalization: Normalization | None
    surrogate_schedule: SurrogateSchedule | None
    selection_version: Annotated[int, Field(ge=1, le=SELECTION_VERSION)]
    quantization_step: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    is_split_early: bool = False


def resolve_settings(
    recipe: Recipe, channel: Channel, model_info: ModelInfo, image_count: int, measurements: Measurements, seed: int
) -> TrainingSettings:
    """Apply every automatic rule to `recipe`.

    Args:
        recipe: The requested hyperparameters.
        channel: The drops and the defenses to train for.
        model_info: The served model.
        image_count: The size of the training split.
        measurements: The results of the baseline.
        seed: The run's seed.

    Raises:
        LimitError: The batch size exceeds the server's limit.
    """
    epoch_limit = get_epoch_limit(recipe, channel)
    has_heavy_drops = recipe.randomize_drop_rate and channel.loss_rate >= HEAVY_DROP_RATE
    has_heavy_noise = bool(epoch_limit) and recipe.readout and _is_heavy_noise(channel, model_info)
    has_transform = measurements.has_transform
    uses_surrogate = recipe.surrogate_pretraining or (has_heavy_noise and recipe.epochs != 0)

    batch_size = select_batch_size(recipe, model_info, image_count)
    steps_per_epoch = math.ceil(image_count / batch_size)
    epochs = schedule_epochs = _select_epoch_count(recipe, image_count, epoch_limit, has_transform)
    if measurements.new_fraction is not None:
        # A whole run's learning rate, since the higher one of a short run would undo the earlier training.
        schedule_epochs = max(epochs, _select_epoch_count(DEFAULT, image_count, None, has_transform))
        if recipe.epochs is None:
            epochs = max(round(measurements.new_fraction * epochs), 1)
    # Under a transmission limit, the teacher pass would be one more transmission.
    uses_distillation = recipe.readout and not epoch_limit and epochs >= MIN_DISTILLATION_EPOCHS

    surrogate_schedule = _select_surrogate_schedule(recipe, image_count, steps_per_epoch) if uses_surrogate else None
    learning_rate = _select_learning_rate(recipe, schedule_epochs * steps_per_epoch)
    temperature_factor = HEAVY_DROP_TEMPERATURE_FACTOR if has_heavy_drops else 1
    if measurements.has_bottleneck and surrogate_schedule:
        learning_rate = recipe.learning_rate or BOTTLENECK_LEARNING_RATE_FACTOR * surrogate_schedule.learning_rate
        temperature_factor = BOTTLENECK_TEMPERATURE_FACTOR

    resolved: dict[str, Any] = {
        "epochs": epochs,
        "batch_size": batch_size,
        "learning_rate": learning_rate,
        "temperature": recipe.temperature * temperature_factor,
        "distillation_weight": recipe.distillation_weight if uses_distillation else 0.0,
        # The ReLU exists for its zeros, which noise and a transform remove, and heavy drops make unnecessary.
        "output_relu": recipe.output_relu and not (epoch_limit or has_heavy_drops or has_transform),
        "transform": has_transform,
        "codecs": _select_codecs(recipe, has_heavy_drops),
        "normalize_contrast": measurements.normalization is not None,
        "surrogate_pretraining": uses_surrogate,
    }
    return TrainingSettings(
        **(vars(recipe) | resolved),
        seed=seed,
        drop_rate=channel.loss_rate,
        view_count=0 if uses_surrogate else _select_view_count(recipe, math.ceil(epochs / EPOCHS_PER_VIEW)),
        flip=measurements.is_flip_invariant,
        cut_mix=_allows_cut_mix(recipe, image_count),
        balance_classes=should_balance_classes(recipe, SELECTION_VERSION),
        subset_readout=measurements.subset_readout,
        normalization=measurements.normalization,
        surrogate_schedule=surrogate_schedule,
        selection_version=SELECTION_VERSION,
        quantization_step=measurements.quantization_step,
    )


def should_use_transform(recipe: Recipe, channel: Channel, model_info: ModelInfo) -> bool:
    """Return whether to fit a transform. Raise InputError if the run cannot, and has a byte budget."""
    incompatibilities = {
        "the recipe has transform=False or no readout": not (recipe.transform and recipe.readout),
        "another codec was requested": recipe.codecs != COMPACT,
        # These simulate datagrams, which carry either features or all of the coefficients.
        "the channel drops packets": channel.loss_rate and (channel.packets or channel.burst),
        # A redundant transform has a fixed size, and an adapter learns better redundancy from all the features.
        "the channel drops elements": channel.loss_rate and (recipe.byte_budget or recipe.epochs != 0),
        # The fit sends clean features, and the decoder describes them and the readout.
        "the run has a privacy defense": _is_private(recipe, channel),
        "the run pretrains on a surrogate": recipe.surrogate_pretraining,
        "the server is of an earlier release": not model_info.accepts_decoders,
    }
    reason = next((description for description, applies in incompatibilities.items() if applies), None)
    if reason and recipe.byte_budget:
        raise InputError(f"byte_budget cannot be met, because {reason}. Omit --byte-budget.")
    return reason is None


def should_use_bottleneck(recipe: Recipe, channel: Channel, model_info: ModelInfo) -> bool:
    """Return whether to fit a bottleneck. The tail must be nearly linear, and no other defense may distort it."""
    is_noise_only = channel.cap and not replace(channel, noise=0).is_defended
    return recipe.bottleneck and recipe.readout and is_noise_only and _is_heavy_noise(channel, model_info)


def get_epoch_limit(recipe: Recipe, channel: Channel) -> int | None:
    """Return the maximum number of epochs, or None. Each epoch lets the server average away more of the noise."""
    return recipe.max_transmissions if channel.is_randomized else None


def should_test_statistics(recipe: Recipe, channel: Channel, selection_version: int) -> bool:
    """Return whether the readout may read feature statistics, which no defense applies to."""
    return recipe.readout and recipe.feature_statistics and selection_version > 1 and not _is_private(recipe, channel)


def should_test_contrast(recipe: Recipe, channel: Channel) -> bool:
    """Return whether to fit a second baseline to normalized images, which is one more transmission."""
    return recipe.normalize_contrast and not get_epoch_limit(recipe, channel)


def should_test_flips(recipe: Recipe, channel: Channel) -> bool:
    """Return whether to score flipped validation images, which is one more transmission."""
    return recipe.augment and not channel.is_randomized


def should_balance_classes(recipe: Recipe, selection_version: int) -> bool:
    """Return whether to weight the classes equally. The server's loss, used without a readout, has no weights."""
    return recipe.readout and selection_version > 1


def select_batch_size(recipe: Recipe, model_info: ModelInfo, image_count: int) -> int:
    """Return the batch size for `image_count` training images. Raise LimitError if it exceeds the server's limit."""
    preferred_size = LARGE_BATCH_SIZE if image_count >= LARGE_DATASET_SIZE else SMALL_BATCH_SIZE
    memory_limit = max(MAX_BATCH_ELEMENTS // math.prod(model_info.feature_shape), 1)
    batch_size = min(recipe.batch_size or min(preferred_size, memory_limit, model_info.max_batch), image_count)
    if batch_size > model_info.max_batch:
        raise LimitError(
            f"batch_size must be at most {model_info.max_batch} for this server, got {batch_size}. Lower --batch-size."
        )
    return batch_size


def _is_private(recipe: Recipe, channel: Channel) -> bool:
    return bool(channel.is_defended or recipe.pruned_fraction or recipe.decorrelation or recipe.label_epsilon)


def _is_heavy_noise(channel: Channel, model_info: ModelInfo) -> bool:
    noise_to_signal_ratio = channel.noise / compute_feature_rms(model_info.feature_norm, model_info.feature_shape)
    return noise_to_signal_ratio >= HEAVY_NOISE_RATIO


def _compute_default_epoch_count(image_count: int) -> int:
    """Return an epoch count that falls with the size of the data set, so that run time grows sublinearly."""
    return max(round(EPOCH_SCALE / image_count**0.25), 1)


def _select_epoch_count(recipe: Recipe, image_count: int, epoch_limit: int | None, has_transform: bool) -> int:
    if recipe.epochs is None and has_transform:
        return min(_compute_default_epoch_count(image_count), MAX_TRANSFORM_EPOCHS)
    if recipe.epochs is None:
        return epoch_limit or _compute_default_epoch_count(image_count)
    return min(recipe.epochs, epoch_limit or recipe.epochs)


def _select_learning_rate(recipe: Recipe, step_count: int) -> float:
    """Return the peak learning rate. Muon's steps have a fixed norm, so a longer run needs smaller ones."""
    return recipe.learning_rate or min(LEARNING_RATE_SCALE / math.sqrt(step_count or 1), MAX_LEARNING_RATE)


def _select_codecs(recipe: Recipe, has_heavy_drops: bool) -> Codecs:
    """Return the codecs. The prediction codec must stay the recipe's, because the baseline has already used it."""
    if has_heavy_drops and recipe.codecs == COMPACT:
        return replace(COMPACT, gradient=Codec("int4"))
    return recipe.codecs


def _select_view_count(recipe: Recipe, preferred_count: int) -> int:
    return min(preferred_count, MAX_VIEW_COUNT) if recipe.augment else 0


def _allows_cut_mix(recipe: Recipe, image_count: int) -> bool:
    """Return whether CutMix applies. It needs soft targets, and a leakage penalty needs features of unmixed images."""
    return recipe.augment and recipe.readout and not recipe.penalizes_leakage and image_count < CUT_MIX_IMAGE_LIMIT


def _select_surrogate_schedule(recipe: Recipe, image_count: int, steps_per_epoch: int) -> SurrogateSchedule:
    epochs = math.ceil(_compute_default_epoch_count(image_count) / SURROGATE_EPOCH_DIVISOR)
    return SurrogateSchedule(
        epochs=epochs,
        learning_rate=_select_learning_rate(recipe, epochs * steps_per_epoch),
        view_count=_select_view_count(recipe, epochs),
        cut_mix=_allows_cut_mix(recipe, image_count),
    )
