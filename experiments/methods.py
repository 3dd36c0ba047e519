"""The methods that are compared, each of which turns a connected model into a predictor."""

import copy
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import nn

import salt_client
from experiments.cells import UNTRAINED, Cell
from salt_client import DEFAULT, PAPER, Predictor, SplitModel
from salt_client.data.preparation import DataSplits
from salt_client.defenses.accounting import TransmissionStats
from salt_client.evaluation.latency import Latency
from salt_client.nn.readout import SubsetReadoutModule
from salt_client.nn.remote_tail import as_batch_function
from salt_client.remote.readout import SubsetReadout
from salt_client.training.checkpoint import Checkpoint
from salt_client.training.factory import create_adapter, create_evaluator, create_tail_client, create_trainer
from salt_client.training.feature_cache import FeatureCache
from salt_client.training.fitting import fit_adapter
from salt_client.training.profiling import compute_latency_report, sum_training_stats
from salt_client.training.result import EpochMetrics, TrainingStats
from salt_client.training.settings import Measurements, resolve_settings
from salt_client.training.trainer import TrainingData
from salt_common.channel.bandwidth_model import PAPER_BANDWIDTH
from salt_common.data.class_names import require_names
from salt_common.data.dataset import Dataset
from salt_common.nn.devices import select_device
from salt_server.models.loading import load_model
from salt_server.partitioning.partition import partition_model


@dataclass(frozen=True)
class Fitted:
    """A method's predictor. `transmission_stats` and `metadata` are what training recorded, if there was any."""

    predictor: Predictor
    transmission_stats: TransmissionStats | None = None
    metadata: dict[str, Any] = field(default_factory=dict)


def apply_method(
    cell: Cell, model: SplitModel, model_name: str | None, dataset: Dataset, splits: DataSplits, max_epochs: int
) -> Fitted:
    """Return the result of the cell's method, after at most `max_epochs` of training."""
    if cell.method == "default":
        return _train_default_recipe(model, dataset, len(splits.train), cell.trial, max_epochs)
    predictor = Predictor(model, allow_clean_features=True)
    # Rescaling compensates for dropped elements and needs no training, so the untrained "selection" method uses it.
    predictor.tail_client = create_tail_client(model, replace(PAPER, rescale=cell.method == "selection"))
    if cell.method == "selection":
        class_indices = require_names(splits.classes, model.classes, "The model")
        predictor.readout = SubsetReadout(splits.classes, np.array(class_indices))
    if cell.method in UNTRAINED:
        return Fitted(predictor)
    if cell.method in ("insertion", "residual"):
        module = create_adapter(model, replace(PAPER, form=cell.method), cell.trial)
        input_shape = model.feature_shape
    else:  # the trainer treats a trainable head as an adapter of images
        module = open_head(model_name, cell.split, seed=cell.trial if cell.method == "retrain" else None)
        input_shape = predictor.preprocessing.input_size
        predictor.head = np.asarray
    return _train_paper_recipe(model, predictor, module, input_shape, splits, cell.trial, max_epochs)


def open_head(model_name: str | None, split: str, seed: int | None) -> nn.Module:
    """Return a trainable copy of the vendor's head. If `seed` is given, its weights are reinitialized."""
    head = copy.deepcopy(partition_model(load_model(model_name), split).head).requires_grad_()
    if seed is not None:
        torch.manual_seed(seed)
        for layer in head.modules():
            if hasattr(layer, "reset_parameters"):
                layer.reset_parameters()
    return head.to(select_device(), memory_format=torch.channels_last)


def _train_paper_recipe(
    model: SplitModel,
    predictor: Predictor,
    module: nn.Module,
    input_shape: tuple[int, ...],
    splits: DataSplits,
    seed: int,
    max_epochs: int,
) -> Fitted:
    """Train `module` on the output of `predictor.head`, and make it the predictor's adapter."""
    tail_client = predictor.tail_client
    recipe = replace(PAPER, epochs=max_epochs)
    settings = resolve_settings(recipe, tail_client.channel, model.description, len(splits.train), Measurements(), seed)
    feature_cache = FeatureCache(
        predictor.head, input_shape, splits.images, predictor.preprocessing, seed, torch.float32
    )
    with closing(feature_cache):
        evaluator = create_evaluator(tail_client, feature_cache, splits)
        data = TrainingData(feature_cache, splits.train, evaluator.map_labels(predictor.readout))
        trainer = create_trainer(model, tail_client, data, SubsetReadoutModule(predictor.readout), settings, module)
        _, history = fit_adapter(trainer, tail_client, evaluator, Checkpoint())
    stats = sum_training_stats(trainer.cost, tail_client, len(history))
    latency = compute_latency_report(trainer.cost.step_metrics, settings, tail_client, PAPER_BANDWIDTH)
    predictor.adapt = as_batch_function(module.eval(), select_device())
    metadata = _build_metadata(stats, latency, history, reached_limit=len(history) == max_epochs)
    return Fitted(predictor, TransmissionStats(len(history)), metadata)


def _train_default_recipe(model: SplitModel, dataset: Dataset, image_count: int, seed: int, max_epochs: int) -> Fitted:
    channel = model.tail_client.channel
    epochs = resolve_settings(DEFAULT, channel, model.description, image_count, Measurements(), seed).epochs
    result = salt_client.train(model, dataset, recipe=replace(DEFAULT, epochs=min(epochs, max_epochs)), seed=seed)
    assert result.latency
    metadata = _build_metadata(result.training, result.latency, result.history, reached_limit=max_epochs < epochs)
    metadata["decision"] = result.decision
    return Fitted(Predictor(model, result.adapter), result.adapter.transmission_stats, metadata)


def _build_metadata(
    stats: TrainingStats, latency: Latency, history: tuple[EpochMetrics, ...], *, reached_limit: bool
) -> dict[str, Any]:
    return asdict(stats) | {
        "capped": reached_limit,
        "paper_model_seconds": latency.paper_model_total_seconds,
        "wire_seconds": latency.measured_total_seconds,
        "history": [asdict(metrics) for metrics in history],
    }
