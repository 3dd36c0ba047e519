"""Fits the best model without an adapter, and takes the measurements that the automatic rules need."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from salt_client.evaluation.evaluator import Evaluator, subsample_evenly
from salt_client.evaluation.predictions import FLIP_TEST_IMAGE_COUNT, is_flip_invariant
from salt_client.evaluation.significance import is_significantly_better
from salt_client.nn.readout import LinearReadoutModule
from salt_client.remote.readout import SubsetReadout
from salt_client.remote.statistics import FeatureStatistics
from salt_client.training import format_1
from salt_client.training.factory import create_evaluator, create_feature_cache
from salt_client.training.feature_cache import FeatureCache
from salt_client.training.input_normalization import Normalization, fit_contrast_normalization
from salt_client.training.model_selection import Candidate
from salt_client.training.preparation import RunContext
from salt_client.training.readout_selection import (
    LOGITS_ONLY,
    WITH_STATISTICS,
    GroupWeights,
    ReadoutImages,
    ScoredReadout,
    select_balanced_rows,
)
from salt_client.training.settings import (
    Measurements,
    should_balance_classes,
    should_test_contrast,
    should_test_flips,
    should_test_statistics,
)
from salt_common.data.class_names import match_names
from salt_common.utils.typing import Floats

_INITIAL_PENALTY = 0.1
_MAX_PROJECTION_ELEMENTS = 1 << 24  # of the features that the statistics' principal components are fitted to
_MAX_PROJECTION_IMAGE_COUNT = 256


@dataclass(frozen=True)
class Baseline:
    """The best readout of the features of one evaluator.

    Attributes:
        normalization: The contrast normalization, or None for the model's preprocessing.
        feature_cache: The features of images with that normalization.
        evaluator: The evaluator of those features.
        images: The images that were sent.
        logits: Their logits.
        statistics: Describes the head's output.
        statistic_values: The statistics of `images`.
        subset_readout: The model's logits of the data set's classes, or None if the model lacks a class.
        logits_only: The best readout that reads no feature statistics.
        selected: The best readout.
    """

    normalization: Normalization | None
    feature_cache: FeatureCache
    evaluator: Evaluator
    images: ReadoutImages
    logits: Floats
    statistics: FeatureStatistics
    statistic_values: Floats
    subset_readout: SubsetReadout | None
    logits_only: ScoredReadout
    selected: ScoredReadout

    @property
    def reads_statistics(self) -> bool:
        """Whether the selected readout reads feature statistics."""
        return self.selected is not self.logits_only

    @property
    def candidate(self) -> Candidate:
        """The selected readout, with no adapter."""
        validation = self.selected.holdout.select_samples(np.arange(self.images.validation_count))
        return Candidate(self.selected.readout, None, validation, self.logits)

    def create_initial_readout(self) -> LinearReadoutModule:
        """Return the linear readout that an adapter's training starts from, which has seen no validation image.

        It is deliberately underfitted, and reads no feature statistics, because a readout that already fits the
        training images leaves no gradient for the adapter.
        """
        rows = slice(self.images.validation_count, None)
        logits = torch.from_numpy(self.logits[rows])
        module = LinearReadoutModule(self.images.splits.classes, logits)
        labels = torch.from_numpy(self.images.labels[rows])
        module.fit(module.whiten(logits), labels, _INITIAL_PENALTY, self.images.balanced)
        return module


def fit_baselines(run: RunContext) -> tuple[Baseline, Baseline]:
    """Return the baseline with the model's preprocessing, and the one with the run's contrast normalization, if any."""
    served = _fit_logits_only(run, None)
    normalized = _fit_normalized(run, served)
    candidates = WITH_STATISTICS if should_test_statistics(run.recipe, run.channel, run.selection_version) else ()
    served = _add_statistics(served, candidates)
    return served, _add_statistics(normalized, candidates) if normalized else served


def refit_baseline(baseline: Baseline, evaluator: Evaluator) -> Baseline:
    """Return the best readout of the images of `baseline`, through the codec and any adapter of `evaluator`."""
    logit_evaluator = replace(evaluator.replace_channel(rescale=True), statistics=None)
    logits = logit_evaluator.compute_readout_inputs(baseline.images.indices, "Fitting the readout")
    return _refit_readouts(replace(baseline, evaluator=evaluator, logits=logits))


def subsample_baseline(baseline: Baseline, max_count: int) -> Baseline:
    """Return the baseline of at most `max_count` of the images, with equal classes if possible. Nothing is sent."""
    labels = baseline.images.labels
    if len(labels) <= max_count:
        return baseline
    rows = select_balanced_rows(labels, max_count)
    return _refit_readouts(
        replace(
            baseline,
            images=baseline.images.select_rows(rows),
            logits=baseline.logits[rows],
            statistic_values=baseline.statistic_values[rows],
        )
    )


def measure_baseline(run: RunContext, baseline: Baseline) -> Measurements:
    """Return the inputs of `resolve_settings` that depend on the data."""
    return Measurements(
        subset_readout=isinstance(baseline.logits_only.readout, SubsetReadout),
        normalization=baseline.normalization,
        is_flip_invariant=should_test_flips(run.recipe, run.channel) and _test_flip_invariance(baseline),
    )


def _refit_readouts(baseline: Baseline) -> Baseline:
    """Fit the readouts to the baseline's changed inputs, with its group weights."""
    logits_only = _select_logit_readout(baseline.images, baseline.logits, baseline.statistics, baseline.subset_readout)
    candidates = [baseline.selected.group_weights] if baseline.reads_statistics else []
    return _add_statistics(replace(baseline, logits_only=logits_only, selected=logits_only), candidates)


def _fit_logits_only(run: RunContext, normalization: Normalization | None) -> Baseline:
    splits = run.splits
    feature_cache = _open_feature_cache(run, normalization)
    images = ReadoutImages.select(
        splits, should_balance_classes(run.recipe, run.selection_version), run.selection_version
    )
    sample_count = min(_MAX_PROJECTION_ELEMENTS // math.prod(run.model.feature_shape) + 1, _MAX_PROJECTION_IMAGE_COUNT)
    sample_indices = subsample_evenly(images.indices[images.validation_count :], sample_count)
    statistics = FeatureStatistics.fit(feature_cache.get_features(sample_indices))
    evaluator = create_evaluator(run.tail_client, feature_cache, splits, run.progress, images.balanced)
    evaluator = replace(evaluator, statistics=statistics, hides_labels=run.recipe.hide_labels)
    inputs = evaluator.replace_channel(rescale=True).compute_readout_inputs(images.indices, "Fitting the readout")
    logits, statistic_values = np.split(inputs, [len(run.model.classes)], axis=1)
    class_indices = match_names(splits.classes, run.model.classes)
    subset_readout = None if None in class_indices else SubsetReadout(splits.classes, np.array(class_indices))
    logits_only = _select_logit_readout(images, logits, statistics, subset_readout)
    return Baseline(
        normalization=normalization,
        feature_cache=feature_cache,
        evaluator=evaluator,
        images=images,
        logits=logits,
        statistics=statistics,
        statistic_values=statistic_values,
        subset_readout=subset_readout,
        logits_only=logits_only,
        selected=logits_only,
    )


def _select_logit_readout(
    images: ReadoutImages, logits: Floats, statistics: FeatureStatistics, subset_readout: SubsetReadout | None
) -> ScoredReadout:
    """Return the subset readout, unless there is none or a linear readout is significantly better."""
    if images.selection_version == format_1.SELECTION_VERSION:
        linear = images.fit_format_1(logits)
    else:
        linear = images.fit_linear(logits, statistics, [LOGITS_ONLY])
    return images.select_better(images.score_subset(subset_readout, logits), linear) if subset_readout else linear


def _add_statistics(baseline: Baseline, candidates: Sequence[GroupWeights]) -> Baseline:
    """Prefer statistics to a linear readout of the logits, but not to a subset readout, which has no parameters."""
    if not candidates:
        return baseline
    inputs = np.concatenate([baseline.logits, baseline.statistic_values], axis=1)
    fitted = baseline.images.fit_linear(inputs, baseline.statistics, candidates)
    if isinstance(baseline.logits_only.readout, SubsetReadout):
        return replace(baseline, selected=baseline.images.select_better(baseline.logits_only, fitted))
    return replace(baseline, selected=baseline.images.select_better(fitted, baseline.logits_only))


def _fit_normalized(run: RunContext, served: Baseline) -> Baseline | None:
    """Return the baseline of an earlier contrast normalization, or of a new one that is significantly better."""
    earlier = run.checkpoint.settings or run.continuation
    if earlier:
        return _fit_logits_only(run, earlier.normalization) if earlier.normalization else None
    if not should_test_contrast(run.recipe, run.channel):
        return None
    # The significance test decides, so any amplification is a candidate.
    min_gain = format_1.MIN_CONTRAST_GAIN if run.checkpoint.began_in_format_1 else 1.0
    normalization = fit_contrast_normalization(run.splits, run.preprocessing, min_gain)
    if normalization is None:
        return None
    normalized = _fit_logits_only(run, normalization)
    # Feature statistics would hide the gain in the logits, from which an adapter learns.
    is_better = is_significantly_better(normalized.selected.holdout, served.selected.holdout, run.selection_version)
    return normalized if is_better else None


def _open_feature_cache(run: RunContext, normalization: Normalization | None) -> FeatureCache:
    preprocessing = run.preprocessing
    if normalization:
        preprocessing = preprocessing.replace_normalization(normalization.mean, normalization.std)
    feature_cache = create_feature_cache(run.model, run.splits.images, run.recipe, run.seed, preprocessing)
    run.exit_stack.callback(feature_cache.close)
    return feature_cache


def _test_flip_invariance(baseline: Baseline) -> bool:
    """Use the readout of training, since the selected one may have been fitted to the validation images."""
    is_subset = isinstance(baseline.logits_only.readout, SubsetReadout)
    readout = baseline.logits_only.readout if is_subset else baseline.create_initial_readout().to_readout()
    positions = subsample_evenly(np.arange(baseline.images.validation_count), FLIP_TEST_IMAGE_COUNT)
    indices = baseline.images.indices[positions]
    evaluator = replace(baseline.evaluator, compute_head_features=baseline.feature_cache.compute_flipped_features)
    original = evaluator.apply_readout(readout, baseline.logits[positions], indices)
    return is_flip_invariant(original, evaluator.predict(readout, indices))
