"""Trains a run's adapter, and selects between it and the readout alone."""

from dataclasses import dataclass, replace

from salt_client.coding.basis import FittedTransform
from salt_client.nn.adapters import Adapter
from salt_client.nn.readout import ReadoutModule, SubsetReadoutModule
from salt_client.remote.readout import SubsetReadout
from salt_client.remote.transform import Transform
from salt_client.remote.transform_client import attach_transform
from salt_client.training.baseline import Baseline, refit_baseline
from salt_client.training.codec_selection import CodecSelection, estimate_request_size, solve_budget
from salt_client.training.factory import create_trainer
from salt_client.training.fitting import fit_adapter
from salt_client.training.model_selection import (
    Candidate,
    attach_adapter,
    calibrate_candidate,
    select_model,
    validate_modules,
)
from salt_client.training.preparation import RunContext
from salt_client.training.result import EpochMetrics
from salt_client.training.settings import TrainingSettings
from salt_client.training.trainer import Trainer, TrainingCost, TrainingData
from salt_common.nn.devices import select_device


@dataclass(frozen=True)
class TrainingOutcome:
    """The `selected` model with its `transform` and the `reason` for it, and the `history` and `cost` of training."""

    selected: Candidate
    transform: Transform | None
    reason: str
    history: tuple[EpochMetrics, ...]
    cost: TrainingCost


def train_adapter(
    run: RunContext, codec: CodecSelection, settings: TrainingSettings, cost: TrainingCost
) -> TrainingOutcome:
    """Train for `settings.epochs`, from the adapter that the run continues or from a new one, and add to `cost`."""
    baseline = start = codec.baseline
    candidates: list[tuple[Candidate, Transform | None]] = []
    initial_adapter = _load_initial_adapter(run)
    if initial_adapter and settings.readout:
        start = refit_baseline(baseline, attach_adapter(baseline.evaluator, initial_adapter))
        candidates.append((_create_adapted_candidate(start, initial_adapter), codec.transform))
    history: tuple[EpochMetrics, ...] = ()
    if settings.epochs:
        tail_client = replace(run.tail_client, codecs=settings.codecs)
        backend = attach_transform(tail_client, codec.transform, settings.rate_weight)
        readout = _create_training_readout(run, start, settings)
        indices = run.splits.train[baseline.evaluator.select_order(run.splits.train)]  # the seed's shuffle is public
        data = TrainingData(baseline.feature_cache, indices, baseline.evaluator.map_labels(readout.to_readout()))
        trainer = create_trainer(run.model, backend, data, readout, settings, _load_initial_adapter(run))
        trainer.cost = cost
        trained, history = fit_adapter(trainer, backend, baseline.evaluator, run.checkpoint)
        cost = trainer.cost  # a checkpoint replaces it
        candidates.append(_finish_candidate(trainer, trained, codec))
    if not candidates:
        reason = "No adapter was trained, because epochs is 0."
        return TrainingOutcome(baseline.candidate, codec.transform, reason, history, cost)
    best, transform = min(candidates, key=lambda pair: pair[0].validation.loss)
    selected, reason = select_model(best, baseline.candidate, settings)
    return TrainingOutcome(selected, transform if selected is best else codec.transform, reason, history, cost)


def _load_initial_adapter(run: RunContext) -> Adapter | None:
    return run.continuation.load_module(select_device(run.model.device)) if run.continuation else None


def _create_training_readout(run: RunContext, baseline: Baseline, settings: TrainingSettings) -> ReadoutModule:
    if not settings.readout:
        return SubsetReadoutModule(SubsetReadout.identity(run.model.classes))
    if settings.subset_readout and baseline.subset_readout:
        return SubsetReadoutModule(baseline.subset_readout)
    return baseline.create_initial_readout()


def _create_adapted_candidate(refitted: Baseline, adapter: Adapter) -> Candidate:
    return calibrate_candidate(replace(refitted.candidate, adapter=adapter))


def _finish_candidate(
    trainer: Trainer, trained: Candidate, codec: CodecSelection
) -> tuple[Candidate, Transform | None]:
    """Return the trained adapter with its best readout, and the transform that gives it the baseline's request size."""
    settings = trainer.settings
    adapter = trainer.modules.adapter
    evaluator = codec.baseline.evaluator
    transform = codec.transform
    if isinstance(transform, FittedTransform):
        size = settings.byte_budget or estimate_request_size(transform, evaluator)
        step = solve_budget(size, transform.basis, attach_adapter(evaluator, adapter), transform.component_count)
        transform = transform.replace_step(step)
        evaluator = evaluator.replace_transform(transform)
        trained = validate_modules(evaluator, trainer.modules, settings.temperature)
    if settings.readout:
        trained = calibrate_candidate(trained)
    if codec.baseline.reads_statistics:  # the adapter was trained without them
        refitted = _create_adapted_candidate(
            refit_baseline(codec.baseline, attach_adapter(evaluator, adapter)), adapter
        )
        trained = min(replace(trained, logits=refitted.logits), refitted, key=lambda model: model.validation.loss)
    return trained, transform
