"""The inputs of an attack."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch

from salt_client.auditing.metrics import EXAMPLE_COUNT
from salt_client.auditing.observations import SimulatedObservations, create_denoiser
from salt_client.auditing.reconstruction import ReconstructionTask
from salt_client.auditing.threat_model import Requirement
from salt_client.data.preparation import DataSplits
from salt_client.defenses.accounting import TransmissionStats
from salt_client.inference.predictor import Predictor
from salt_client.nn.image_similarity import resize_for_reconstruction
from salt_common.data.class_names import require_names
from salt_common.data.dataset import map_in_batches
from salt_common.utils.progress import Progress, ignore_progress
from salt_common.utils.typing import Floats, Indices

T = TypeVar("T")

_MAX_AUXILIARY_FEATURE_ELEMENTS = 1 << 26
_MAX_AUXILIARY_IMAGES = 8000
_MAX_TARGET_IMAGES = 500


@dataclass(frozen=True, eq=False)
class AttackContext:
    """Everything that an `Attack` can use. `task`, `unadapted` and `adapted` index the same subset of `splits`.

    Attributes:
        task: The auxiliary and the target images, with methods that train decoders and score reconstructions.
        unadapted: What the server receives for an image that is sent with no adapter.
        adapted: What the server receives for an image that is sent through the adapter and its transform.
        head_features: The head's output, which the server never receives.
        predictor: The head, the adapter and the readout.
        splits: The whole data set.
        dataset_indices: The index in `splits` of each image of `task`.
        transmission_stats: How the training run sent its images.
        test_logits: The tail's logits for `splits.test`, if they were measured.
        test_scores: The readout's scores for `splits.test`, if `test_logits` were measured.
        attributes: The values of the user's attribute, by index in `splits`.
    """

    task: ReconstructionTask
    unadapted: SimulatedObservations
    adapted: SimulatedObservations
    head_features: Floats
    predictor: Predictor
    splits: DataSplits
    dataset_indices: Indices
    transmission_stats: TransmissionStats = field(default_factory=TransmissionStats)
    test_logits: Floats | None = None
    test_scores: Floats | None = None
    attributes: dict[int, str] = field(default_factory=dict)
    _cache: dict[Callable[..., Any], Any] = field(default_factory=dict, init=False)

    def satisfies(self, requirement: Requirement) -> bool:
        """Return whether this context has the input that `requirement` names."""
        return {
            Requirement.TRAINING_TRAFFIC: True,  # simulated from `transmission_stats`
            Requirement.LOGITS: self.test_logits is not None,
            Requirement.GRADIENTS: self.test_scores is not None,
            Requirement.ATTRIBUTE: bool(self.attributes),
        }[requirement]

    def get_labels(self, dataset_indices: Indices) -> Indices:
        """Return the labels of the images at `dataset_indices` in `splits`, as indices of the readout's classes."""
        class_indices = require_names(self.splits.classes, self.predictor.readout.classes, "The readout")
        return np.array(class_indices)[self.splits.labels[dataset_indices]]

    def compute_once(self, function: Callable[["AttackContext"], T]) -> T:
        """Return `function(self)`, cached so that several attacks can share an intermediate result."""
        if function not in self._cache:
            self._cache[function] = function(self)
        return self._cache[function]


def create_attack_context(
    predictor: Predictor,
    splits: DataSplits,
    feature_shape: Sequence[int],
    *,
    step_count: int,
    device: torch.device,
    has_bottleneck: bool = False,
    progress: Progress = ignore_progress,
) -> AttackContext:
    """Sample auxiliary images from the training split and target images from the test split, and compute features.

    The optional inputs of the context have their defaults. Set them with `dataclasses.replace`.

    Args:
        predictor: The head, the adapter and the defenses to attack.
        splits: The data set.
        feature_shape: The shape of one image's features, which bounds the number of images that fit in memory.
        step_count: The number of training steps of an attacker's network.
        device: The device that attackers train on.
        has_bottleneck: Whether the predictor's transform also applies to transmissions with no adapter.
        progress: The callback for the progress of the head.
    """
    rng = np.random.default_rng(0)
    max_image_count = max(_MAX_AUXILIARY_FEATURE_ELEMENTS // math.prod(feature_shape), 2 * EXAMPLE_COUNT)
    auxiliary_indices = rng.permutation(splits.train)[: min(max_image_count, _MAX_AUXILIARY_IMAGES)]
    target_indices = rng.permutation(splits.test)[: min(max_image_count // 2, _MAX_TARGET_IMAGES)]
    dataset_indices = np.concatenate([auxiliary_indices, target_indices])
    task = ReconstructionTask(
        images=map_in_batches(lambda indices: resize_for_reconstruction(splits.images[indices]), dataset_indices),
        auxiliary_indices=np.arange(len(auxiliary_indices)),
        target_indices=np.arange(len(auxiliary_indices), len(dataset_indices)),
        step_count=step_count,
        device=device,
    )
    head_features = map_in_batches(
        lambda indices: predictor.compute_head_features(splits.images[indices]),
        dataset_indices,
        on_progress=lambda completed, total: progress("Running the head", completed, total),
    )
    unadapted = SimulatedObservations(
        head_features,
        predictor.tail_client.channel,
        predictor.tail_client.clip_norm,
        predictor.preprocessing.input_size[1:],
        denoise=create_denoiser(predictor.transform if has_bottleneck else None),
    )
    adapted = unadapted.apply_adapter(predictor.adapt)
    if predictor.transform:  # the server has the decoder, so the attacker gets its output
        adapted = adapted.apply_adapter(predictor.transform.reconstruct)
        if has_bottleneck:
            unadapted = unadapted.apply_adapter(predictor.transform.reconstruct)
    return AttackContext(task, unadapted, adapted, head_features, predictor, splits, dataset_indices)
