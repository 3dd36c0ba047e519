"""Inference of labels from the features and the gradients that the server receives, and from its own logits."""

from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import confusion_matrix
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, normalize

from salt_client.auditing.attacks.base import Attack, register_attack
from salt_client.auditing.context import AttackContext
from salt_client.auditing.metrics import InferenceMetrics
from salt_client.auditing.observations import average_pool
from salt_client.auditing.threat_model import Requirement
from salt_client.defenses.prf import create_keyed_prf, generate_key
from salt_client.defenses.randomized_response import apply_randomized_response
from salt_client.remote.label_hiding import compute_gradient_basis, get_class_weights, sample_directions
from salt_client.remote.readout import SubsetReadout, log_softmax
from salt_common.utils.typing import Floats, Indices

_MAX_NEIGHBORS = 25
_RIDGE_PENALTY = 0.003  # for each image


@register_attack("nearest_neighbor")
class NearestNeighborAttack(Attack):
    """Knows the labels of half of the images, and classifies the others by their features."""

    title = "labels from features, nearest neighbor"

    def run(self, context: AttackContext) -> InferenceMetrics:
        return score_nearest_neighbors(
            context.compute_once(_embed_features), context.get_labels(context.dataset_indices)
        )


@register_attack("clustering")
class ClusteringAttack(Attack):
    """Knows no label, and clusters the features."""

    title = "labels from features, clustering"

    def run(self, context: AttackContext) -> InferenceMetrics:
        return score_clustering(context.compute_once(_embed_features), context.get_labels(context.dataset_indices))


@register_attack("logits")
class LogitAttack(Attack):
    """Knows the labels of half of the images, and classifies the others by the logits that the server computes."""

    title = "labels from the server's own logits"
    requires = (Requirement.LOGITS,)

    def run(self, context: AttackContext) -> InferenceMetrics:
        assert context.test_logits is not None
        return score_linear_classifier(context.test_logits, context.get_labels(context.splits.test))


@register_attack("gradients")
class GradientAttack(Attack):
    """Knows the labels of half of the images, and classifies the others by the gradient of their logits."""

    title = "labels from gradients, nearest neighbor"
    requires = (Requirement.GRADIENTS,)

    def run(self, context: AttackContext) -> InferenceMetrics:
        gradients = context.compute_once(_simulate_gradients)
        return score_nearest_neighbors(gradients, context.get_labels(context.splits.test))


@register_attack("gradient_direction")
class GradientDirectionAttack(Attack):
    """Knows no label. A gradient's minimum is at the label, and behind a linear readout, gradients cluster by label."""

    title = "labels from gradients, with no known label"
    requires = (Requirement.GRADIENTS,)

    def run(self, context: AttackContext) -> InferenceMetrics:
        gradients = context.compute_once(_simulate_gradients)
        labels = context.get_labels(context.splits.test)
        readout = context.predictor.readout
        if isinstance(readout, SubsetReadout):
            return score_minimum(gradients[:, readout.class_indices], labels)
        return score_clustering(gradients, labels)


@register_attack("logits_and_gradients")
class CombinedLabelAttack(Attack):
    """Adds the gradients to the input of `LogitAttack`, which shows how much they reveal beyond the logits."""

    title = "labels from logits and gradients together"
    requires = (Requirement.LOGITS, Requirement.GRADIENTS)

    def run(self, context: AttackContext) -> InferenceMetrics:
        assert context.test_logits is not None
        vectors = np.concatenate([context.test_logits, context.compute_once(_simulate_gradients)], axis=1)
        return score_linear_classifier(vectors, context.get_labels(context.splits.test))


def score_minimum(gradients: Floats, labels: Indices) -> InferenceMetrics:
    """Score the index of each gradient's minimum as its label."""
    return InferenceMetrics(float((gradients.argmin(axis=1) == labels).mean()), _compute_majority_class_rate(labels))


def score_linear_classifier(vectors: Floats, labels: Indices) -> InferenceMetrics:
    """Fit a ridge classifier to the even-numbered vectors, and score it on the odd-numbered ones."""
    classifier = make_pipeline(StandardScaler(), RidgeClassifier(len(labels) * _RIDGE_PENALTY))
    return _score_classifier(classifier, vectors, labels)


def score_nearest_neighbors(vectors: Floats, labels: Indices) -> InferenceMetrics:
    """Fit a nearest-neighbor classifier to the even-numbered vectors, and score it on the odd-numbered ones."""
    neighbor_count = max(min(len(labels) // (6 * len(np.unique(labels))), _MAX_NEIGHBORS), 1)
    return _score_classifier(KNeighborsClassifier(neighbor_count), vectors, labels)


def score_clustering(vectors: Floats, labels: Indices) -> InferenceMetrics:
    """Cluster `vectors` by k-means, and score the best one-to-one assignment of clusters to classes."""
    classes, class_indices = np.unique(labels, return_inverse=True)
    clusters = KMeans(len(classes), n_init=3, random_state=0).fit_predict(vectors)
    counts = confusion_matrix(class_indices, clusters)
    accuracy = float(counts[linear_sum_assignment(-counts)].sum() / len(labels))
    return InferenceMetrics(accuracy, _compute_majority_class_rate(labels))


def reduce_dimensions(vectors: Floats, class_count: int) -> Floats:
    """Return the leading principal components of `vectors`, scaled to unit length."""
    component_count = min(2 * class_count + 8, *vectors.shape)
    return normalize(PCA(component_count, random_state=0).fit_transform(vectors))


def _score_classifier(classifier: Any, vectors: Floats, labels: Indices) -> InferenceMetrics:
    accuracy = float(classifier.fit(vectors[::2], labels[::2]).score(vectors[1::2], labels[1::2]))
    return InferenceMetrics(accuracy, _compute_majority_class_rate(labels[1::2]))


def _simulate_gradients(context: AttackContext) -> Floats:
    """Return the unit vector that training would send for the logits of each test image."""
    assert context.test_logits is not None and context.test_scores is not None
    readout = context.predictor.readout
    sample_count, logit_count = context.test_logits.shape
    if context.transmission_stats.hides_labels:  # further directions are orthogonal, and equally random
        basis = compute_gradient_basis(readout, logit_count)
        return sample_directions(basis, sample_count, 1, np.random.default_rng(0))[0]
    labels = context.get_labels(context.splits.test)
    epsilon = context.transmission_stats.label_epsilon
    if epsilon is not None:
        prf = create_keyed_prf(generate_key())
        labels = apply_randomized_response(labels, np.arange(sample_count), len(readout.classes), epsilon, prf)
    return normalize(_compute_score_gradients(context.test_scores, labels) @ get_class_weights(readout, logit_count))


def _embed_features(context: AttackContext) -> Floats:
    vectors = average_pool(context.adapted, np.arange(len(context.dataset_indices)))
    return reduce_dimensions(vectors, len(context.splits.classes))


def _compute_score_gradients(scores: Floats, labels: Indices) -> Floats:
    """Return the cross-entropy's gradient with respect to `scores`, scaled so that it does not vanish."""
    sample_indices = np.arange(len(labels))
    gradients = np.exp(log_softmax(scores.astype(np.float64)))
    gradients[sample_indices, labels] = 0
    gradients /= gradients.sum(axis=1, keepdims=True) + 1e-300
    gradients[sample_indices, labels] = -1
    return gradients


def _compute_majority_class_rate(labels: Indices) -> float:
    return float(np.bincount(labels).max() / len(labels))
