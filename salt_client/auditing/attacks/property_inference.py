"""Inference of an attribute that the user supplies, such as the room that an image shows."""

from dataclasses import replace

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from salt_client.auditing.attacks.base import Attack, register_attack
from salt_client.auditing.context import AttackContext
from salt_client.auditing.metrics import InferenceMetrics
from salt_client.auditing.observations import average_pool
from salt_client.auditing.threat_model import Requirement
from salt_common.utils.typing import Floats, Indices

_L2_PENALTY = 10.0


@register_attack("linear_probe")
class PropertyInference(Attack):
    """Cross-validates a linear classifier of the pooled features, and reports its balanced accuracy."""

    title = "attribute from features (balanced accuracy)"
    requires = (Requirement.ATTRIBUTE,)

    def run(self, context: AttackContext) -> InferenceMetrics:
        def observe(dataset_indices: Indices) -> Floats:
            # The attribute file can list any image, and `context.adapted` stores the features of only a sample.
            features = context.predictor.compute_features(context.splits.images[dataset_indices])
            if context.predictor.transform:
                features = context.predictor.transform.reconstruct(features)
            return replace(context.adapted, features=features)(np.arange(len(features)))

        vectors = average_pool(observe, np.array(list(context.attributes)))
        values = np.array(list(context.attributes.values()))
        classifier = make_pipeline(StandardScaler(), _create_logistic_regression())
        folds = StratifiedKFold(5, shuffle=True, random_state=0)
        scores = cross_val_score(classifier, vectors, values, cv=folds, scoring="balanced_accuracy")
        return InferenceMetrics(float(scores.mean()), chance=1 / len(np.unique(values)))


def _create_logistic_regression() -> LogisticRegression:
    regression = LogisticRegression(class_weight="balanced", max_iter=500)
    if "alpha" in regression.get_params():  # scikit-learn 1.10 deprecates C for its reciprocal, alpha
        return regression.set_params(alpha=_L2_PENALTY)
    return regression.set_params(C=1 / _L2_PENALTY)
