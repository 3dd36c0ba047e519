"""The paired test that selects the readout, the contrast normalization and the adapter."""

import math
from statistics import NormalDist

import numpy as np

from salt_client.evaluation.comparison import SIGNIFICANCE_LEVEL
from salt_client.evaluation.predictions import Predictions

SELECTION_VERSION = 2
"""Stored in a checkpoint, so that a resumed run selects the same baseline. Version 1 did not weight classes."""

_CRITICAL_VALUE = NormalDist().inv_cdf(1 - SIGNIFICANCE_LEVEL)
_TEMPERATURES = np.geomspace(1 / 16, 16, 17).tolist()


def is_significantly_better(candidate: Predictions, incumbent: Predictions, version: int = SELECTION_VERSION) -> bool:
    """Return whether held-out scores on the same images show that `candidate` should replace `incumbent`.

    Two conditions must hold. The candidate's weighted accuracy is higher even without any one image. And its Brier
    score is lower in a one-sided paired test at SIGNIFICANCE_LEVEL, the normal approximation of the sign-flip test.
    The Brier score uses the probabilities of every image, where McNemar's test uses only the images that change.
    Both classifiers are calibrated first, so that confidence alone is no advantage.
    """
    accuracy_gains = incumbent.weights * (candidate.is_correct.astype(int) - incumbent.is_correct)
    if version == 1:
        return _compute_z_score(accuracy_gains) > 1
    if accuracy_gains.sum() - max(accuracy_gains.max(), 0) < 1e-9:
        return False
    return _compute_z_score(compute_brier_gains(candidate, incumbent)) > _CRITICAL_VALUE


def compute_brier_gains(candidate: Predictions, incumbent: Predictions) -> np.ndarray:
    """Return by how much `candidate` lowers each image's weighted Brier score, after both are calibrated."""
    scores = [_calibrate_predictions(predictions).compute_brier_scores() for predictions in (incumbent, candidate)]
    return incumbent.weights * (scores[0] - scores[1])


def _compute_z_score(differences: np.ndarray) -> float:
    """Return the sum of paired `differences`, over its standard deviation if each sign were random."""
    return float(differences.sum()) / (math.sqrt(np.square(differences).sum()) or 1)


def _calibrate_predictions(predictions: Predictions) -> Predictions:
    """Return `predictions` at the temperature that minimizes their loss."""
    return min(map(predictions.scale_by_temperature, _TEMPERATURES), key=lambda scaled: scaled.loss)
