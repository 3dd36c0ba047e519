"""Validates a run's inputs and prepares its data, before any features are transmitted."""

import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace

import numpy as np

from salt_client.channel import Channel
from salt_client.data.preparation import DataSplits, check_class_count, prepare_data_splits
from salt_client.defenses.prf import create_keyed_prf, load_or_create_noise_key
from salt_client.defenses.randomized_response import apply_randomized_response
from salt_client.evaluation.evaluator import subsample_evenly
from salt_client.inference.split_model import SplitModel
from salt_client.remote.private_servers import record_private_server
from salt_client.remote.tail_client import TailClient
from salt_client.remote.transform import Transform
from salt_client.training import format_1
from salt_client.training.checkpoint import Checkpoint
from salt_client.training.continuation import Continuation
from salt_client.training.custom_head import serialize_head
from salt_client.training.device_compute import select_early_split
from salt_client.training.factory import create_feature_cache, create_tail_client
from salt_client.training.recipe import Recipe
from salt_client.training.run_signature import build_run_signature
from salt_client.training.settings import (
    TRANSFORM_VALIDATION_COUNT,
    TrainingSettings,
    get_epoch_limit,
    select_batch_size,
    should_use_transform,
)
from salt_common.data.class_names import require_names
from salt_common.data.dataset import Dataset
from salt_common.data.preprocessing import Preprocessing
from salt_common.protocol.model_info import SplitInfo
from salt_common.utils.progress import Progress
from salt_common.utils.typing import Floats, Indices
from salt_common.utils.validation import check_range

log = logging.getLogger(__name__)

_MAX_SAMPLE_ELEMENTS = 1 << 24
_MAX_SAMPLE_IMAGE_COUNT = 512


@dataclass(frozen=True)
class RunContext:
    """The inputs of every later stage of a run.

    Attributes:
        model: The model, at the revision that the run began with.
        tail_client: The client with the run's defenses and nonce.
        head: The head as ONNX, to save with the adapter.
        splits: The images and their labels. Training labels are randomized if the recipe requests it.
        preprocessing: The model's preprocessing, with the white levels of the training images.
        recipe: The requested hyperparameters.
        seed: The seed of all randomness except the privacy noise.
        checkpoint: The run's checkpoint.
        progress: The progress callback.
        exit_stack: Releases resources when the run ends.
        uses_transform: Whether the run fits a transform.
        early_split: The model's split if it was selected to limit the device's compute, and otherwise None.
        continuation: The adapter that the run starts from, if any.
        bottleneck: The transform that `tail_client` applies before its noise, if any.
    """

    model: SplitModel
    tail_client: TailClient
    head: bytes
    splits: DataSplits
    preprocessing: Preprocessing
    recipe: Recipe
    seed: int
    checkpoint: Checkpoint
    progress: Progress
    exit_stack: ExitStack
    uses_transform: bool
    early_split: SplitInfo | None
    continuation: Continuation | None
    bottleneck: Transform | None = None

    @property
    def channel(self) -> Channel:
        """The run's drops and defenses."""
        return self.tail_client.channel

    @property
    def selection_version(self) -> int:
        """The version of the significance test that selects the baseline."""
        return self.checkpoint.selection_version

    def sample_head_features(self) -> tuple[Indices, Floats]:
        """Return the indices of a sample of the training images, and their features. Nothing is sent."""
        image_count = min(_MAX_SAMPLE_ELEMENTS // math.prod(self.model.feature_shape) + 1, _MAX_SAMPLE_IMAGE_COUNT)
        indices = subsample_evenly(self.splits.train, image_count)
        images = self.splits.images
        with closing(create_feature_cache(self.model, images, self.recipe, self.seed, self.preprocessing)) as cache:
            return indices, cache.compute_features(indices)


@contextmanager
def prepare_run(
    model: SplitModel,
    dataset: Dataset,
    recipe: Recipe,
    seed: int,
    checkpoint: Checkpoint,
    progress: Progress,
    continuation: Continuation | None,
) -> Iterator[RunContext]:
    """Yield the context of a new run, or of the run that wrote `checkpoint`.

    Raises:
        InputError: The data set, the seed or the noise is invalid, or `checkpoint` is from another run.
        LimitError: The batch size exceeds the server's limit.
    """
    check_range("seed", seed, 0)
    check_class_count(dataset)  # before the server spends seconds on exporting an early split
    # A run that began in format 1 keeps its codec, its noise and its data splits.
    is_format_1 = checkpoint.began_in_format_1
    if checkpoint.model_fingerprint:  # the run may have begun on another version, or on an earlier revision
        model = model.select_revision(checkpoint.model_fingerprint)
    uses_transform = should_use_transform(recipe, model.tail_client.channel, model.description) and not is_format_1
    model, early_split = _select_split(model, recipe, checkpoint.settings, uses_transform, continuation)
    if not is_format_1:
        model = model.adopt_class_names(dataset.classes)
    nonce = checkpoint.nonce
    if nonce is None and continuation:  # unchanged features then repeat their noise, which cannot be averaged away
        nonce = continuation.adapter.nonce or None
    tail_client = create_tail_client(model, recipe, nonce=nonce, check_noise=not is_format_1)
    head = serialize_head(model)
    preprocessing = model.description.preprocessing
    if continuation:
        preprocessing = continuation.get_preprocessing(preprocessing)
    preprocessing = preprocessing.fit_white_levels(dataset.train.images)
    history = continuation.history if continuation else None
    with ExitStack() as exit_stack:
        splits = exit_stack.enter_context(
            prepare_data_splits(
                dataset,
                preprocessing,
                progress,
                format_1_splits=is_format_1,
                history=history,
                min_validation_count=TRANSFORM_VALIDATION_COUNT if uses_transform else 0,
            )
        )
        splits = randomize_training_labels(splits, recipe.label_epsilon)
        _check_recipe(recipe, tail_client, splits)
        if continuation:
            continuation.warn_of_label_leakage(splits.classes, recipe.label_epsilon)
        _begin_checkpoint(checkpoint, tail_client, splits, recipe, seed, continuation)
        if tail_client.channel.is_defended or recipe.pruned_fraction or recipe.penalizes_leakage:
            record_private_server(tail_client.transport.address)
        yield RunContext(
            model=model,
            tail_client=tail_client,
            head=head,
            splits=splits,
            preprocessing=preprocessing,
            recipe=recipe,
            seed=seed,
            checkpoint=checkpoint,
            progress=progress,
            exit_stack=exit_stack,
            uses_transform=uses_transform,
            early_split=early_split,
            continuation=continuation,
        )


def randomize_training_labels(splits: DataSplits, epsilon: float | None) -> DataSplits:
    """Apply randomized response at `epsilon`, unless it is None. The result holds no true training label."""
    if epsilon is None:
        return splits
    prf = create_keyed_prf(load_or_create_noise_key())
    digests = splits.images.digests[splits.train]
    labels = splits.labels.copy()
    labels[splits.train] = apply_randomized_response(labels[splits.train], digests, len(splits.classes), epsilon, prf)
    # Directories are read class by class, and a server could invert a shuffle that is derived from the seed.
    order = np.argsort(prf(digests[:, None], "order", 1)[:, 0], kind="stable")
    return replace(splits, labels=labels, train=splits.train[order])


def _select_split(
    model: SplitModel,
    recipe: Recipe,
    stored_settings: TrainingSettings | None,
    uses_transform: bool,
    continuation: Continuation | None,
) -> tuple[SplitModel, SplitInfo | None]:
    """Return the model at the run's split, and that split if it was selected to limit the device's compute."""
    if recipe.split is not None:
        return model.select_split(recipe.split), None
    if stored_settings:
        split = model.description.find_split(stored_settings.split)
        is_early = stored_settings.is_split_early
    elif continuation:
        split = model.description.find_split(continuation.adapter.model.split)
        is_early = continuation.is_split_early
    else:
        split = select_early_split(model, recipe) if uses_transform else None
        is_early = True
    if split is None:
        return model, None
    return model.select_split(split.name), split if is_early else None


def _check_recipe(recipe: Recipe, tail_client: TailClient, splits: DataSplits) -> None:
    """Report now what would otherwise be noticed only after the baseline."""
    model_info = tail_client.model_info
    select_batch_size(recipe, model_info, len(splits.train))
    if not recipe.readout and splits.classes != model_info.classes:
        remedy = "The paper's recipe needs the model's classes. Use --recipe default."
        require_names(splits.classes, model_info.classes, model_info.model, remedy)
    epoch_limit = get_epoch_limit(recipe, tail_client.channel)
    if epoch_limit and recipe.epochs and recipe.epochs > epoch_limit:
        log.warning(
            "epochs is limited to %d, because each epoch lets the server average away more noise. "
            "Raise --sends for more.",
            epoch_limit,
        )


def _begin_checkpoint(
    checkpoint: Checkpoint,
    tail_client: TailClient,
    splits: DataSplits,
    recipe: Recipe,
    seed: int,
    continuation: Continuation | None,
) -> None:
    extra_keys = {"init_adapter": continuation.compute_digest()} if continuation else {}
    signature = build_run_signature(tail_client, splits, recipe, seed) | extra_keys
    if checkpoint.format == 1:
        stored_recipe = format_1.adjust_recipe(recipe, tail_client.channel, tail_client.model_info)
        checkpoint.verify_signature(build_run_signature(tail_client, splits, stored_recipe, seed) | extra_keys)
    else:
        checkpoint.verify_signature(signature)
    checkpoint.begin(signature, tail_client.nonce)
