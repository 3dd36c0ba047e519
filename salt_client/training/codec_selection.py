"""Fits a run's transform, and selects its quantization step."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from salt_client.coding.accuracy_loss import bound_accuracy_loss
from salt_client.coding.basis import FittedTransform, TransformBasis, fit_basis, select_image_count
from salt_client.coding.gradient_sampling import sample_gradients
from salt_client.coding.pixel_erasure import erase_pixels, extract_pixel_patches, select_erasure_image_count
from salt_client.coding.rate_control import RateModel
from salt_client.evaluation.accuracy import compute_wilson_interval
from salt_client.evaluation.evaluator import Evaluator, subsample_evenly
from salt_client.evaluation.significance import is_significantly_better
from salt_client.remote.transform import Transform
from salt_client.training.baseline import Baseline, refit_baseline, subsample_baseline
from salt_client.training.device_compute import compute_transform_macs
from salt_client.training.preparation import RunContext
from salt_client.training.trainer import TrainingCost
from salt_common.codecs.transform import MAX_COMPONENT_COUNT
from salt_common.data.dataset import split_into_batches
from salt_common.errors import InputError
from salt_common.nn.devices import select_device
from salt_common.utils.typing import Indices

log = logging.getLogger("salt_client.training")

MAX_ACCURACY_LOSS = 0.01
"""The default size may cost half the width of the held-out accuracy's 95% interval, up to this bound.

A paired significance test is no criterion here: it also rejects a loss that is too small to matter, at every size.
"""

MIN_DEFAULT_BYTES = 200
"""TCP, TLS and HTTP/2 add about this much to each call, so a smaller request would trade accuracy for little."""

# The search covers these fractions of the scalar codec's size. Each trial is a pass over the held-out images.
_MIN_SIZE_FRACTION = 1 / 256
_MAX_SIZE_FRACTION = 1 / 2
_SIZE_RESOLUTION = 1.2
_SEARCH_TRIAL_MACS = 10**12  # limits the images of a trial with a large model
_MIN_SEARCH_IMAGE_COUNT = 400
_MIN_SEARCH_IMAGES_PER_CLASS = 10

_INHERITED_LOSS_FACTOR = 2
_MAX_BASIS_VIEW_COUNT = 4
_ERASURE_BATCH_SIZE = 32
_SEARCH_RATE_IMAGE_COUNT = 32
_BUDGET_RATE_IMAGE_COUNT = 256


@dataclass(frozen=True)
class CodecSelection:
    """The codec that a run trains through.

    Attributes:
        baseline: The best readout through that codec, whose evaluator has the transform.
        transform: The transform, or the run's bottleneck, or None if the run has neither.
    """

    baseline: Baseline
    transform: Transform | None


def select_codec(run: RunContext, reference: Baseline, cost: TrainingCost) -> CodecSelection:
    """Fit a transform for the stored step, the byte budget or the smallest size that keeps the accuracy of `reference`.

    A run that continues an adapter tries its transform first.
    Under drops, the transform is redundant and has one step. The time and the traffic are added to `cost`.

    Raises:
        InputError: The byte budget is less than the size of a request with no coefficients.
    """
    stored_settings = run.checkpoint.settings
    if not (stored_settings.transform if stored_settings else run.uses_transform):
        return CodecSelection(reference, run.bottleneck)
    start_time = time.perf_counter()
    evaluator = replace(reference.evaluator, call_metrics=cost.setup_metrics)
    codec = _inherit_codec(run, reference, evaluator) or _fit_codec(run, reference, evaluator, cost)
    cost.seconds += time.perf_counter() - start_time
    return codec


def _fit_coded_baseline(reference: Baseline, evaluator: Evaluator, transform: Transform) -> CodecSelection:
    coded_evaluator = evaluator.replace_transform(transform)
    baseline = refit_baseline(reference, coded_evaluator)
    return CodecSelection(replace(baseline, evaluator=replace(coded_evaluator, call_metrics=None)), transform)


def _inherit_codec(run: RunContext, reference: Baseline, evaluator: Evaluator) -> CodecSelection | None:
    """Return the transform of the adapter that the run continues, unless the new images show that it is too coarse."""
    stored_settings = run.checkpoint.settings
    if not run.continuation or run.recipe.byte_budget or (stored_settings and stored_settings.quantization_step):
        return None
    transform = run.continuation.load_transform(select_device(run.model.device), run.channel.loss_rate)
    if transform is None:
        return None
    codec = _fit_coded_baseline(reference, evaluator, transform)
    # The search stopped where the loss was just acceptable, so that test alone would fail half of the time.
    is_too_coarse = not _is_accuracy_loss_acceptable(reference, codec.baseline, _INHERITED_LOSS_FACTOR)
    return None if is_too_coarse and not stored_settings else codec


def _fit_codec(run: RunContext, reference: Baseline, evaluator: Evaluator, cost: TrainingCost) -> CodecSelection:
    start_time = time.perf_counter()
    stored_settings = run.checkpoint.settings
    basis = _fit_basis(run, reference, evaluator.replace_channel(loss_rate=0), cost)
    log.debug("Fitting the transform took %.1f s.", time.perf_counter() - start_time)
    drop_rate = run.channel.loss_rate
    if drop_rate:
        basis = basis.add_redundancy(drop_rate)
    elif (stored_settings or run.recipe).erase_pixels:
        basis = _erase_pixels(basis, reference)

    device = select_device(run.model.device)

    def fit_coded_baseline(baseline: Baseline, step: float) -> CodecSelection:
        return _fit_coded_baseline(baseline, evaluator, basis.create_transform(step, device))

    if stored_settings and stored_settings.quantization_step:
        return fit_coded_baseline(reference, stored_settings.quantization_step)
    if run.recipe.byte_budget:
        return fit_coded_baseline(reference, solve_budget(run.recipe.byte_budget, basis, evaluator))
    if drop_rate:
        codec = fit_coded_baseline(reference, basis.max_deviation)
        return codec if _is_accuracy_loss_acceptable(reference, codec.baseline) else CodecSelection(reference, None)
    sample = subsample_baseline(reference, _select_search_image_count(run))
    codec = _search_step(sample, basis, partial(fit_coded_baseline, sample))
    if codec.transform is None:
        return CodecSelection(reference, None)
    return codec if sample is reference else _fit_coded_baseline(reference, evaluator, codec.transform)


def _select_search_image_count(run: RunContext) -> int:
    min_count = max(_MIN_SEARCH_IMAGE_COUNT, _MIN_SEARCH_IMAGES_PER_CLASS * len(run.splits.classes))
    return max(_SEARCH_TRIAL_MACS // max(run.model.description.total_macs, 1), min_count)


def solve_budget(byte_budget: int, basis: TransformBasis, evaluator: Evaluator, component_count: int = 0) -> float:
    """Return the step at which the features of `evaluator` meet `byte_budget`. `RateModel` describes the arguments.

    Raises:
        InputError: No step does.
    """
    rate_model = RateModel(basis, evaluator, _select_rate_indices(evaluator, _BUDGET_RATE_IMAGE_COUNT), component_count)
    step = rate_model.solve_step(byte_budget)
    min_size = math.ceil(rate_model.estimate_size(step))
    if min_size > byte_budget:
        raise InputError(
            f"byte_budget must be at least {min_size}, the size of an empty request, got {byte_budget}. "
            "Raise --byte-budget."
        )
    return step


def estimate_request_size(transform: FittedTransform, evaluator: Evaluator) -> int:
    """Return the smallest byte budget that the features of `evaluator` meet with `transform`."""
    indices = _select_rate_indices(evaluator, _BUDGET_RATE_IMAGE_COUNT)
    rate_model = RateModel(transform.basis, evaluator, indices, transform.component_count)
    return math.ceil(rate_model.estimate_size(transform.step))


def _fit_basis(run: RunContext, reference: Baseline, evaluator: Evaluator, cost: TrainingCost) -> TransformBasis:
    """Fit to images that the baseline has already sent, and to augmented views of them if they are too few."""
    indices = reference.images.indices[reference.images.validation_count :]
    sample_count = select_image_count(run.model.feature_shape)
    indices = subsample_evenly(indices, sample_count)
    codecs = evaluator.tail_client.codecs
    codecs = replace(codecs, training=codecs.prediction, gradient=codecs.prediction)
    evaluator = replace(evaluator, tail_client=replace(evaluator.tail_client, codecs=codecs))
    readout = reference.selected.readout
    features, gradients = sample_gradients(evaluator, readout, indices, run.seed)
    for view in range(_MAX_BASIS_VIEW_COUNT if run.recipe.augment else 0):
        missing_count = sample_count - (view + 1) * len(indices)
        if missing_count <= 0:
            break
        compute_view = partial(reference.feature_cache.compute_features, view=view)
        view_evaluator = replace(evaluator, compute_head_features=compute_view)
        view_indices = subsample_evenly(indices, missing_count)
        view_features, view_gradients = sample_gradients(view_evaluator, readout, view_indices, run.seed)
        features += view_features
        gradients += view_gradients
    cost.sample_count += sum(map(len, gradients))
    max_macs = math.inf
    if run.early_split:
        max_macs = compute_transform_macs(run.model.description, run.early_split, run.recipe)
    return fit_basis(features, gradients, MAX_COMPONENT_COUNT, max_macs)


def _erase_pixels(basis: TransformBasis, reference: Baseline) -> TransformBasis:
    """Fit to training images, preferring those whose features are cached. Nothing is sent."""
    splits = reference.evaluator.splits
    image_count = select_erasure_image_count(basis.layout)
    if not image_count:
        return basis
    cached_indices = subsample_evenly(reference.images.indices[reference.images.validation_count :], image_count)
    other_indices = subsample_evenly(np.setdiff1d(splits.train, cached_indices), image_count - len(cached_indices))
    batches = split_into_batches(np.concatenate([cached_indices, other_indices]), _ERASURE_BATCH_SIZE)
    get_features = reference.feature_cache.get_features
    coefficients = torch.cat([basis.compute_coefficients(torch.from_numpy(get_features(batch))) for batch in batches])
    pixel_patches = torch.cat([extract_pixel_patches(splits.images[batch], basis.layout) for batch in batches])
    return erase_pixels(basis, coefficients, pixel_patches)


def _search_step(
    reference: Baseline, basis: TransformBasis, fit_coded_baseline: Callable[[float], CodecSelection]
) -> CodecSelection:
    """Bisect the size, and return the smallest candidate that was accepted.

    If there is none, return the largest, unless it is significantly worse. Then return `reference` with no transform.
    """
    evaluator = reference.evaluator
    indices = _select_rate_indices(evaluator, _SEARCH_RATE_IMAGE_COUNT)
    rate_model = RateModel(basis, evaluator, indices)
    scalar_size = evaluator.measure_request_size(indices)
    upper_bound_bytes = _MAX_SIZE_FRACTION * scalar_size
    lower_bound_bytes = max(_MIN_SIZE_FRACTION * scalar_size, min(MIN_DEFAULT_BYTES, upper_bound_bytes / 2))
    selected = CodecSelection(reference, None)
    while upper_bound_bytes > _SIZE_RESOLUTION * lower_bound_bytes:
        size = math.sqrt(lower_bound_bytes * upper_bound_bytes)
        log.debug("Trying the transform at %.0f bytes.", size)
        candidate = fit_coded_baseline(rate_model.solve_step(size))
        if _is_accuracy_loss_acceptable(reference, candidate.baseline):
            upper_bound_bytes = size
            selected = candidate
        else:
            lower_bound_bytes = size
    if selected.transform or is_significantly_better(reference.selected.holdout, candidate.baseline.selected.holdout):
        return selected
    return candidate


def _is_accuracy_loss_acceptable(reference: Baseline, coded: Baseline, factor: float = 1.0) -> bool:
    holdout = reference.selected.holdout
    accuracy_loss = bound_accuracy_loss(holdout, coded.selected.holdout)
    log.debug("The transform costs up to %.2f points of accuracy.", 100 * accuracy_loss)
    low, high = compute_wilson_interval(holdout.accuracy, len(holdout.labels))
    is_small = accuracy_loss <= factor * min((high - low) / 2, MAX_ACCURACY_LOSS)
    return is_small or is_significantly_better(coded.selected.holdout, holdout)


def _select_rate_indices(evaluator: Evaluator, count: int) -> Indices:
    """Return `count` validation images, or all of them and training images for the remainder."""
    validation_indices = subsample_evenly(evaluator.splits.validation, count)
    training_indices = subsample_evenly(evaluator.splits.train, count - len(validation_indices))
    return np.concatenate([validation_indices, training_indices])
