"""The training loop."""

import copy
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypedDict

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from salt_client.nn.adapters import Adapter
from salt_client.nn.adversary import InversionAdversary
from salt_client.nn.readout import ReadoutModule
from salt_client.nn.remote_tail import RemoteTail
from salt_client.nn.translator import create_optimizers
from salt_client.remote.backend import TailBackend
from salt_client.remote.concurrency import map_concurrently
from salt_client.remote.label_hiding import LabelHidingBackend, compute_gradient_basis
from salt_client.remote.tail_client import TailClient
from salt_client.training.feature_cache import FeatureCache
from salt_client.training.losses import (
    apply_cut_mix,
    compute_distance_correlation,
    compute_soft_targets,
    sample_drop_rates,
)
from salt_client.training.settings import TrainingSettings
from salt_common.data.class_balance import compute_class_weights
from salt_common.data.dataset import split_into_batches
from salt_common.nn.devices import configure_malloc, limit_torch_threads
from salt_common.nn.optimizers import Muon, create_muon_optimizers, linear_warmup_decay, step_optimizers
from salt_common.utils.metrics import CallMetrics
from salt_common.utils.progress import Progress, ignore_progress
from salt_common.utils.typing import Floats, Indices

SEQUENTIAL_STEP_COUNT = 4
"""A run's first steps do not overlap, so that they time an otherwise idle link."""

_CUT_MIX_PROBABILITY = 0.5
_SHUFFLE_STREAM = 1
_STEP_STREAM = 2


class TrainableModules(nn.Module):
    """The adapter, the readout and any adversary, whose parameters training updates."""

    def __init__(self, adapter: Adapter, readout: ReadoutModule, adversary: InversionAdversary | None = None) -> None:
        super().__init__()
        self.adapter = adapter
        self.readout = readout
        self.adversary = adversary


@dataclass(frozen=True)
class TrainingData:
    """The training samples.

    Attributes:
        feature_cache: Provides the features of every image.
        indices: The images to train on.
        labels: The index in the readout's classes of every image's class.
    """

    feature_cache: FeatureCache
    indices: Indices
    labels: Indices


@dataclass
class TrainingCost:
    """The time and the traffic of training so far.

    Attributes:
        sample_count: The number of samples whose gradient was computed.
        seconds: The wall time, including that of `setup_metrics`.
        step_metrics: The metrics of each step.
        setup_metrics: The metrics of the teacher pass, and of fitting the transform and the surrogate tail.
    """

    sample_count: int = 0
    seconds: float = 0.0
    step_metrics: list[CallMetrics] = field(default_factory=list)
    setup_metrics: list[CallMetrics] = field(default_factory=list)


class TrainerState(TypedDict):
    """The result of `Trainer.state_dict`. Each of `optimizers` maps a parameter's index to its named tensors."""

    weights: dict[str, Any]
    optimizers: list[dict[int, dict[str, torch.Tensor]]]
    teacher_logits: Floats | None
    cost: TrainingCost


@dataclass(frozen=True)
class _Step:
    number: int
    indices: Indices
    view: int | None
    flip: bool
    features: torch.Tensor
    replica: TrainableModules
    metrics: CallMetrics


class Trainer:
    """Trains `modules` through a frozen tail, with up to `settings.pipeline_depth` concurrent steps.

    Each step computes its gradients on a replica of the weights from when it began, and gradients are applied in
    order. So the result does not depend on which step finishes first.
    """

    def __init__(
        self, modules: TrainableModules, backend: TailBackend, data: TrainingData, settings: TrainingSettings
    ) -> None:
        configure_malloc()
        self.modules = modules
        self.backend = backend
        self.data = data
        self.settings = settings
        self.cost = TrainingCost()
        self.device = next(modules.parameters()).device
        self.classes = modules.readout.to_readout().classes
        self.steps_per_epoch = math.ceil(len(data.indices) / settings.batch_size)
        self.total_step_count = settings.epochs * self.steps_per_epoch
        self._step_backend = _create_step_backend(backend, modules, settings)
        self._teacher_logits: Floats | None = None
        self._class_weights = torch.from_numpy(compute_class_weights(data.labels[data.indices])).float().to(self.device)
        self._optimizers = _create_optimizers(modules, settings, data.feature_cache.dtype)
        self._replicas = [copy.deepcopy(modules).train() for _ in range(settings.pipeline_depth)]

    def train_epoch(self, epoch: int, progress: Progress = ignore_progress, *, flip: bool | None = None) -> float:
        """Run the zero-based `epoch`, and return its mean loss. `flip` overrides `settings.flip`."""
        start_time = time.perf_counter()
        losses = []
        for batches, concurrency in self._schedule_batches(epoch):
            steps = self._load_steps(batches, epoch, self.settings.flip if flip is None else flip, concurrency)
            with limit_torch_threads(concurrency):
                for step, loss in map_concurrently(self._compute_gradients, steps, concurrency):
                    self._apply_gradients(step)
                    losses.append(loss)
                    self.cost.step_metrics.append(step.metrics)
                    progress("Training", step.number + 1, self.total_step_count)
        self.backend.verify_pending_gradients()
        self.cost.sample_count += len(self.data.indices)
        self.cost.seconds += time.perf_counter() - start_time
        return float(np.mean(losses))

    def _compute_gradients(self, step: _Step) -> tuple[_Step, float]:
        """Run the forward and the backward pass on the step's replica, in a worker thread."""
        rng = np.random.default_rng([self.settings.seed, step.number, _STEP_STREAM])
        with step.metrics.time_stage("adapter"):
            features = step.features
            targets = self._compute_targets(step.indices)
            if self.settings.cut_mix and rng.random() < _CUT_MIX_PROBABILITY:
                features, targets = apply_cut_mix(features, targets, rng)
            with torch.autocast(self.device.type, torch.bfloat16, enabled=features.dtype == torch.bfloat16):
                adapted_features = step.replica.adapter(features)
            loss = self._compute_cross_entropy(step, adapted_features, targets, rng)
            if self.settings.decorrelation:
                loss = loss + self.settings.decorrelation * self._compute_leakage(step, adapted_features)
            if step.replica.adversary:
                pixels = self.data.feature_cache.get_images(step.indices, step.view, step.flip)
                (loss + step.replica.adversary(adapted_features, pixels)).backward()
            else:
                loss.backward()
        return step, loss.item()

    def _compute_cross_entropy(
        self, step: _Step, features: torch.Tensor, targets: torch.Tensor, rng: np.random.Generator
    ) -> torch.Tensor:
        """Send `features` through the tail, and return the loss, through which autograd reaches the adapter."""
        tail = RemoteTail(self._step_backend, step.metrics)
        drop_seed = int(rng.integers(2**63))
        if not self.settings.readout:
            return tail.cross_entropy(features, targets, seed=drop_seed)
        drop_rates = None
        if self.settings.randomize_drop_rate:
            drop_rates = sample_drop_rates(self.settings.drop_rate, len(targets), rng)
        logits = step.replica.readout(tail(features, seed=drop_seed, drop_rates=drop_rates))
        return F.cross_entropy(logits / self.settings.temperature, targets)

    def _apply_gradients(self, step: _Step) -> None:
        """Move the replica's gradients and batch norm statistics to `modules`, and take an optimizer step."""
        with step.metrics.time_stage("adapter"):
            for parameter, replica_parameter in zip(self.modules.parameters(), step.replica.parameters(), strict=True):
                parameter.grad = replica_parameter.grad
                replica_parameter.grad = None
            buffer_pairs = zip(self.modules.adapter.buffers(), step.replica.adapter.buffers(), strict=True)
            for buffer, replica_buffer in buffer_pairs:
                buffer.copy_(replica_buffer)
            has_schedule = self.settings.optimizer == "muon"
            factor = linear_warmup_decay(step.number, self.total_step_count) if has_schedule else 1.0
            step_optimizers(self._optimizers, factor)

    def _schedule_batches(self, epoch: int) -> list[tuple[list[tuple[int, Indices]], int]]:
        """Return the epoch's numbered batches in two groups, sequential and pipelined, each with its concurrency."""
        first_step = epoch * self.steps_per_epoch
        order = np.random.default_rng([self.settings.seed, epoch, _SHUFFLE_STREAM]).permutation(self.data.indices)
        batches = list(enumerate(split_into_batches(order, self.settings.batch_size), start=first_step))
        sequential_count = max(SEQUENTIAL_STEP_COUNT - first_step, 0)
        return [(batches[:sequential_count], 1), (batches[sequential_count:], self.settings.pipeline_depth)]

    def _load_steps(
        self, batches: list[tuple[int, Indices]], epoch: int, flip: bool, concurrency: int
    ) -> Iterator[_Step]:
        """Yield a step for each batch, with its features and a replica of the current weights."""
        view = self._select_view(epoch)

        def load_step(batch: tuple[int, Indices]) -> _Step:
            number, indices = batch
            metrics = CallMetrics()
            with metrics.time_stage("head"):
                features = self._load_features(indices, view, flip).to(self.device)
            return _Step(number, indices, view, flip, features, self._replicas[number % len(self._replicas)], metrics)

        # The head needs no trained weights, so it can run ahead without making any gradient staler.
        for step in map_concurrently(load_step, batches, min(concurrency, 2)):
            step.replica.load_state_dict(self.modules.state_dict())
            yield step

    def _select_view(self, epoch: int) -> int | None:
        return epoch % self.settings.view_count if self.settings.view_count else None

    def _load_features(self, indices: Indices, view: int | None, flip: bool) -> torch.Tensor:
        is_view_reused = self.settings.epochs > max(self.settings.view_count, 1)
        use_cache = self.settings.cache_head and is_view_reused
        return self.data.feature_cache.get_training_batch(indices, view, flip=flip, use_cache=use_cache)

    def _compute_targets(self, indices: Indices) -> torch.Tensor:
        labels = torch.from_numpy(self.data.labels[indices]).to(self.device)
        if not self.settings.readout:
            return labels
        teacher_logits = None
        if self._teacher_logits is not None:
            teacher_logits = torch.from_numpy(self._teacher_logits[indices]).to(self.device)
        targets = compute_soft_targets(labels, len(self.classes), teacher_logits, self.settings)
        # Cross-entropy is linear in its targets, so a sample's weight stays with its label through CutMix.
        return targets * self._class_weights[labels, None] if self.settings.balance_classes else targets

    def _compute_leakage(self, step: _Step, features: torch.Tensor) -> torch.Tensor:
        images = torch.from_numpy(self.data.feature_cache.get_images(step.indices, step.view, step.flip))
        return compute_distance_correlation(images.to(self.device), features)

    def compute_teacher_logits(self, backend: TailBackend, progress: Progress = ignore_progress) -> None:
        """Store each training image's logits without the adapter, from `backend`. Do nothing without distillation."""
        if not self.settings.distillation_weight:
            return
        start_time = time.perf_counter()
        readout = self.modules.readout.to_readout()

        def predict_batch(indices: Indices) -> tuple[Indices, Floats, CallMetrics]:
            metrics = CallMetrics()
            features = self._load_features(indices, self._select_view(0), self.settings.flip)
            logits = RemoteTail(backend, metrics)(features, seed=0)
            return indices, readout(logits.cpu().numpy()), metrics

        batches = split_into_batches(self.data.indices, self.settings.batch_size)
        self._teacher_logits = self._allocate_teacher_logits()
        with limit_torch_threads(self.settings.pipeline_depth):
            results = map_concurrently(predict_batch, batches, self.settings.pipeline_depth)
            for completed_count, (indices, logits, metrics) in enumerate(results, start=1):
                self._teacher_logits[indices] = logits
                self.cost.setup_metrics.append(metrics)
                progress("Computing teacher logits", completed_count, len(batches))
        self.cost.seconds += time.perf_counter() - start_time

    def _allocate_teacher_logits(self) -> Floats:
        return np.zeros((len(self.data.labels), len(self.classes)), np.float32)

    def state_dict(self) -> TrainerState:
        """Return what `load_state_dict` needs to continue after the last completed epoch."""
        return {
            "weights": self.modules.state_dict(),
            "optimizers": [optimizer.state_dict()["state"] for optimizer in self._optimizers],
            "teacher_logits": self._teacher_logits,
            "cost": self.cost,
        }

    def load_state_dict(self, state: TrainerState) -> None:
        """Restore the result of `state_dict`. The optimizers keep the hyperparameters of `settings`."""
        self.modules.load_state_dict(state["weights"])
        for optimizer, optimizer_state in zip(self._optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": optimizer_state})
        self._teacher_logits = state["teacher_logits"]
        self.cost = state["cost"]

    def create_state_template(self, epoch_count: int) -> TrainerState:
        """Return a state whose arrays have the shapes and dtypes of those after `epoch_count` epochs."""
        return {
            "weights": self.modules.state_dict(),
            "optimizers": [
                _create_optimizer_template(optimizer) if epoch_count else {} for optimizer in self._optimizers
            ],
            "teacher_logits": self._allocate_teacher_logits() if self.settings.distillation_weight else None,
            "cost": TrainingCost(),
        }


def _create_step_backend(backend: TailBackend, modules: TrainableModules, settings: TrainingSettings) -> TailBackend:
    """Return `backend`, with label hiding if that is requested and the backend is a server."""
    if not (settings.hide_labels and isinstance(backend, TailClient)):
        return backend
    basis = compute_gradient_basis(modules.readout.to_readout(), len(backend.model_info.classes))
    return LabelHidingBackend(backend, basis, settings.direction_count)


def _create_optimizers(
    modules: TrainableModules, settings: TrainingSettings, dtype: torch.dtype
) -> list[torch.optim.Optimizer]:
    if settings.optimizer == "adam":
        return [torch.optim.Adam(modules.parameters(), settings.learning_rate)]
    optimizers = create_muon_optimizers(
        modules.adapter, settings.learning_rate, settings.weight_decay, dtype, modules.readout.parameters()
    )
    return optimizers + create_optimizers(modules.adversary) if modules.adversary else optimizers


def _create_optimizer_template(optimizer: torch.optim.Optimizer) -> dict[int, dict[str, torch.Tensor]]:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if isinstance(optimizer, Muon):
        return {index: {"average": parameter} for index, parameter in enumerate(parameters)}
    return {
        index: {"exp_avg": parameter, "exp_avg_sq": parameter, "step": torch.empty(())}
        for index, parameter in enumerate(parameters)
    }
