"""Pretraining under heavy noise, which transmits no image.

If the noise is much larger than the features, the tail's logits are nearly linear in the features. The Jacobian can be
measured on noise alone, and the adapter can then train against that linear surrogate for any number of epochs.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from salt_client.coding.noise_probing import measure_noise_jacobian, select_probes_per_score
from salt_client.evaluation.evaluator import subsample_evenly
from salt_client.evaluation.predictions import FLIP_TEST_IMAGE_COUNT, Predictions, is_flip_invariant
from salt_client.nn.readout import SubsetReadoutModule
from salt_client.nn.remote_tail import RemoteTail
from salt_client.nn.transform import create_reconstruction_function
from salt_client.remote.backend import CallOptions, TailBackend
from salt_client.remote.readout import SubsetReadout
from salt_client.remote.tail_client import TailClient
from salt_client.remote.transform import Transform
from salt_client.remote.transform_client import TransformTailClient
from salt_client.training.trainer import TrainableModules, Trainer
from salt_common.utils.metrics import CallMetrics
from salt_common.utils.progress import Progress
from salt_common.utils.typing import Floats, Indices

_Graph = tuple[torch.Tensor, torch.Tensor]


class LinearSurrogateTail(TailBackend[_Graph]):
    """A local approximation of the bottleneck, clipping, noise, the tail and the readout.

    Args:
        jacobian: The mean gradient of each class's logit with respect to the flattened features.
        noise_logits: Logits of pure noise. A random one is added to each sample's logits.
        clip_norm: The norm that each sample is clipped to.
        bottleneck: The transform that precedes clipping, if any.
    """

    def __init__(
        self, jacobian: torch.Tensor, noise_logits: torch.Tensor, clip_norm: float, bottleneck: Transform | None
    ) -> None:
        self._reconstruct = create_reconstruction_function(bottleneck, jacobian.device)
        self._jacobian = jacobian
        self._noise_logits = noise_logits
        self._clip_norm = clip_norm

    def forward(self, features: Floats, options: CallOptions) -> tuple[Floats, _Graph]:
        """Return the approximate logits, and the input and the output of their autograd graph."""
        inputs = torch.from_numpy(features).to(self._jacobian.device).requires_grad_(options.requires_grad)
        vectors = self._reconstruct(inputs).flatten(1)
        noise_indices = np.random.default_rng(options.seed).integers(len(self._noise_logits), size=len(vectors))
        logits = vectors @ self._jacobian.T
        clip_factors = self._clip_norm / vectors.norm(dim=1, keepdim=True).clamp(min=self._clip_norm)
        logits = logits * clip_factors + self._noise_logits[noise_indices.tolist()]
        return logits.detach().cpu().numpy(), (inputs, logits)

    def backward(self, handle: _Graph, grad_output: Floats) -> Floats:
        """Return the gradient of the features."""
        inputs, logits = handle
        (gradient,) = torch.autograd.grad(logits, inputs, torch.from_numpy(grad_output).to(logits.device))
        return gradient.cpu().numpy()


def pretrain_on_surrogate(trainer: Trainer, tail_client: TailClient, progress: Progress) -> None:
    """Train the trainer's adapter on a surrogate of `tail_client`, and add the time and the traffic to its cost.

    Does nothing unless the trainer's settings have a `surrogate_schedule`.
    """
    schedule = trainer.settings.surrogate_schedule
    if schedule is None:
        return
    metrics = CallMetrics()
    with metrics.time_stage("codec"):
        surrogate = _fit_surrogate(trainer, tail_client, metrics, progress)
    # The surrogate includes the readout.
    readout = SubsetReadoutModule(SubsetReadout.identity(trainer.classes))
    modules = TrainableModules(trainer.modules.adapter, readout, trainer.modules.adversary)
    surrogate_trainer = Trainer(modules, surrogate, trainer.data, replace(trainer.settings, **vars(schedule)))

    def report_step(_stage: str, completed_count: int, total_count: int) -> None:
        progress("Pretraining on the surrogate tail", completed_count, total_count)

    surrogate_trainer.train_epoch(0, report_step)
    # The flip test needs a classifier that is better than chance, which under heavy noise takes an epoch.
    flip = _test_flip_invariance(surrogate_trainer)
    for epoch in range(1, schedule.epochs):
        surrogate_trainer.train_epoch(epoch, report_step, flip=flip)
    trainer.cost.setup_metrics.append(metrics)
    trainer.cost.seconds += metrics.total_seconds + surrogate_trainer.cost.seconds


def _fit_surrogate(
    trainer: Trainer, tail_client: TailClient, metrics: CallMetrics, progress: Progress
) -> LinearSurrogateTail:
    class_count = len(trainer.classes)
    jacobian, noise_logits = measure_noise_jacobian(
        tail_client,
        trainer.modules.readout,
        score_count=class_count,
        probes_per_score=select_probes_per_score(class_count, len(trainer.data.indices)),
        batch_size=trainer.settings.batch_size,
        device=trainer.device,
        metrics=metrics,
        on_progress=partial(progress, "Fitting the surrogate tail"),
    )
    bottleneck = tail_client.transform if isinstance(tail_client, TransformTailClient) else None
    return LinearSurrogateTail(jacobian.flatten(1), noise_logits, tail_client.model_info.feature_norm, bottleneck)


@torch.no_grad()
def _test_flip_invariance(trainer: Trainer) -> bool:
    """Run the flip test on training images, through the trainer's adapter and backend."""
    indices = subsample_evenly(trainer.data.indices, FLIP_TEST_IMAGE_COUNT)
    batches = np.array_split(indices, math.ceil(len(indices) / trainer.settings.batch_size))
    tail = RemoteTail(trainer.backend)

    def predict(compute_features: Callable[[Indices], Floats]) -> Predictions:
        features = (torch.from_numpy(compute_features(batch)).to(trainer.device) for batch in batches)
        logits = torch.cat([tail(trainer.modules.adapter(batch), seed=0) for batch in features])
        return Predictions(logits.cpu().numpy(), trainer.data.labels[indices])

    feature_cache = trainer.data.feature_cache
    return is_flip_invariant(predict(feature_cache.compute_features), predict(feature_cache.compute_flipped_features))
