"""The hyperparameters that a user requests. `settings.resolve_settings` turns them into those of one run."""

from dataclasses import dataclass
from functools import cache
from typing import Annotated, Literal, get_type_hints

from pydantic import Field, TypeAdapter, ValidationError

from salt_client.nn.limits import MAX_ADAPTER_DEPTH
from salt_common.codecs.base import COMPACT, EXACT, Codecs
from salt_common.errors import InputError

MAX_WIDTH = 4096
MAX_PIPELINE_DEPTH = 64

Count = Annotated[int, Field(ge=1)]
NonNegativeInt = Annotated[int, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
NonNegativeFloat = Annotated[float, Field(ge=0, le=1e6)]
PositiveFloat = Annotated[float, Field(gt=0, le=1e6)]


@dataclass(frozen=True)
class Recipe:
    """The hyperparameters of training. Derive one with `dataclasses.replace(DEFAULT, epochs=5)`.

    Attributes:
        name: The name in summaries and reports.
        form: "residual" computes z + S(z), and "insertion" computes S(z).
        architecture: "slim" has `width` channels. "paper" has the features' channels, and batch normalization.
        depth: The number of 3×3 convolutions.
        width: The number of hidden channels of the "slim" architecture. An early split may leave compute for fewer.
        output_relu: Whether the adapter ends in a ReLU if the head does. Its zeros compress well.
        normalize_contrast: Whether to normalize low-contrast images, if that improves the readout significantly.
        split: The name of a split that the server offers. None selects an early one if the run uses a transform and
            the server was given no --split, and otherwise the model's.
        transform: Whether to send the coefficients of a fitted transform. It applies with a readout and the `COMPACT`
            codecs, with no privacy defense, and under drops only if `epochs` is 0.
        byte_budget: The mean size of a prediction's request with the transform, or None for the smallest size that
            costs no measurable validation accuracy.
        rate_weight: The weight in the loss of the logarithm of the coefficients' size.
        codecs: The encodings of features and gradients.
        pipeline_depth: The number of concurrent steps. Gradients are stale by `pipeline_depth - 1` steps.
        reduced_precision: Whether to train in bfloat16 on hardware that supports it.
        cache_head: Whether to reuse the head's output between epochs.
        rescale: Whether the receiver scales the received elements to compensate for the dropped ones.
        clip: Whether each sample's norm is clipped before noise is added.
        randomize_drop_rate: Whether each sample gets a drop rate between 0 and slightly above the channel's.
        max_transmissions: The maximum number of epochs under privacy noise, or None for no limit.
        surrogate_pretraining: Whether to pretrain on the device, against a linear approximation of the tail.
        bottleneck: Whether heavy noise is preceded by a projection onto the directions that the tail responds to.
        erase_pixels: Whether the transform omits the directions that predict pixels more than they affect the tail.
        adversary_weight: The weight of ResSFL's penalty, the SSIM of a decoder that trains along with the adapter.
        pruned_fraction: The fraction of the features' channels that are set to zero, after DISCO.
        decorrelation: The weight of NoPeek's distance correlation penalty.
        label_epsilon: The ε of randomized response on the training labels, or None for the true labels.
        hide_labels: Whether to request gradients along random directions, and to apply the labels on the device.
        direction_count: The number of those directions for each sample. Each costs one `Backward` call.
        check_gradients: Whether to verify the server's gradients against its logits.
        readout: Whether a readout maps logits to classes. If false, the server computes the loss over all its classes.
        feature_statistics: Whether the readout may also read statistics of the head's output, in a run with no
            privacy defense.
        augment: Whether to use shifts, crops, flips and CutMix.
        temperature: The softmax temperature of the loss.
        distillation_weight: The weight of the unadapted model's prediction in each target.
        label_smoothing: The label smoothing of runs without distillation.
        optimizer: "muon" has linear warm-up and decay, and "adam" has a constant learning rate.
        learning_rate: The peak learning rate, or None to derive it from the number of steps.
        weight_decay: Muon's weight decay.
        batch_size: The batch size, or None to derive it from the sizes of the data set and the features.
        epochs: The maximum number of epochs, or None to derive it from the size of the data set. With 0, the run fits
            only the readout and the transform.
        patience: The number of consecutive epochs without improvement after which training stops.
        loss_tolerance: How far above its minimum the validation loss may be in an epoch that counts as improved.
        fallback_to_baseline: Whether to save only the readout unless the adapter is significantly better.

    Raises:
        InputError: A field has the wrong type or is out of range.
    """

    name: str = "default"
    # Adapter
    form: Literal["residual", "insertion"] = "residual"
    architecture: Literal["slim", "paper"] = "slim"
    depth: Annotated[int, Field(ge=1, le=MAX_ADAPTER_DEPTH)] = 2
    width: Annotated[int, Field(ge=1, le=MAX_WIDTH)] = 128
    output_relu: bool = True
    normalize_contrast: bool = True
    # Prediction size
    split: str | None = None
    transform: bool = True
    byte_budget: Count | None = None
    rate_weight: NonNegativeFloat = 0.02
    # Throughput
    codecs: Codecs = COMPACT
    pipeline_depth: Annotated[int, Field(ge=1, le=MAX_PIPELINE_DEPTH)] = 4
    reduced_precision: bool = True
    cache_head: bool = True
    # Channel
    rescale: bool = True
    clip: bool = True
    randomize_drop_rate: bool = True
    # Privacy
    max_transmissions: Count | None = 1
    surrogate_pretraining: bool = False
    bottleneck: bool = True
    erase_pixels: bool = False
    adversary_weight: NonNegativeFloat = 0.0
    pruned_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.0
    decorrelation: NonNegativeFloat = 0.0
    label_epsilon: PositiveFloat | None = None
    hide_labels: bool = False
    direction_count: Count = 3
    check_gradients: bool = True
    # Objective
    readout: bool = True
    feature_statistics: bool = True
    augment: bool = True
    temperature: PositiveFloat = 4.0
    distillation_weight: Fraction = 0.5
    label_smoothing: Fraction = 0.05
    # Optimization
    optimizer: Literal["muon", "adam"] = "muon"
    learning_rate: PositiveFloat | None = None
    weight_decay: NonNegativeFloat = 0.1
    batch_size: Count | None = None
    epochs: NonNegativeInt | None = None
    # Model selection
    patience: Count = 5
    loss_tolerance: NonNegativeFloat = 0.1
    fallback_to_baseline: bool = True

    def __post_init__(self) -> None:
        recipe_type: type = type(self)
        for name, validator in _create_field_validators(recipe_type).items():
            value = getattr(self, name)
            try:
                validator.validate_python(value, strict=True)
            except ValidationError as error:
                requirement = error.errors()[0]["msg"].removeprefix("Input should be ")
                raise InputError(f"{name} must be {requirement}, got {value!r}.") from None
        if self.epochs == 0 and (self.penalizes_leakage or self.surrogate_pretraining or not self.readout):
            raise InputError("epochs must be at least 1 for a recipe that needs an adapter, got 0. Raise --epochs.")

    @property
    def penalizes_leakage(self) -> bool:
        """Whether the loss compares the adapter's output with the images, which makes the adapter a defense."""
        return bool(self.decorrelation or self.adversary_weight)


@cache
def _create_field_validators(recipe_type: type) -> dict[str, TypeAdapter]:
    return {name: TypeAdapter(hint) for name, hint in get_type_hints(recipe_type, include_extras=True).items()}


DEFAULT = Recipe()
PAPER = Recipe(
    name="paper",
    architecture="paper",
    normalize_contrast=False,
    transform=False,
    codecs=EXACT,
    pipeline_depth=1,
    reduced_precision=False,
    rescale=False,
    clip=False,
    randomize_drop_rate=False,
    max_transmissions=None,
    check_gradients=False,
    readout=False,
    feature_statistics=False,
    augment=False,
    temperature=1.0,
    optimizer="adam",
    learning_rate=1e-3,
    batch_size=128,
    epochs=100,
    loss_tolerance=0.0,
    fallback_to_baseline=False,
)
