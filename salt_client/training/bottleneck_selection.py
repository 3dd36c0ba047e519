"""Gives a run with heavy noise its bottleneck, before any image is transmitted."""

from dataclasses import replace
from functools import partial

import torch

from salt_client.coding.bottleneck import fit_bottleneck
from salt_client.coding.noise_probing import measure_noise_jacobian, select_probes_per_score
from salt_client.remote.transform import Transform
from salt_client.remote.transform_client import attach_transform
from salt_client.training.preparation import RunContext
from salt_client.training.settings import select_batch_size, should_use_bottleneck
from salt_client.training.trainer import TrainingCost
from salt_common.nn.devices import select_device
from salt_common.utils.metrics import CallMetrics

_MAX_SCORE_COUNT = 64  # a model with more logits is probed along random combinations of them


def attach_bottleneck(run: RunContext, cost: TrainingCost) -> RunContext:
    """Return `run` with a bottleneck on every transmission, if it should have one, and add the fit to `cost`."""
    bottleneck = _select_bottleneck(run, cost)
    if bottleneck is None:
        return run
    return replace(run, tail_client=attach_transform(run.tail_client, bottleneck), bottleneck=bottleneck)


def _select_bottleneck(run: RunContext, cost: TrainingCost) -> Transform | None:
    if run.continuation:  # its adapter has learned to use its own bottleneck, or none
        return run.continuation.load_bottleneck(select_device(run.model.device))
    recipe = run.checkpoint.settings or run.recipe
    if run.checkpoint.began_in_format_1 or not should_use_bottleneck(recipe, run.channel, run.model.description):
        return None
    metrics = CallMetrics()
    with metrics.time_stage("codec"):
        bottleneck = fit_bottleneck(
            _measure_jacobian(run, metrics),
            torch.from_numpy(run.sample_head_features()[1]),
            run.tail_client.clip_norm,
            select_device(run.model.device),
        )
    cost.setup_metrics.append(metrics)
    cost.seconds += metrics.total_seconds
    return bottleneck


def _measure_jacobian(run: RunContext, metrics: CallMetrics) -> torch.Tensor:
    """Probe the model's logits, and not the user's classes, so that a continued run can add classes."""
    logit_count = len(run.model.classes)
    if logit_count <= _MAX_SCORE_COUNT:
        weights = torch.eye(logit_count)
    else:
        weights = torch.randn(logit_count, _MAX_SCORE_COUNT, generator=torch.Generator().manual_seed(run.seed))
    score_count = weights.shape[1]
    image_count = len(run.splits.train)
    jacobian, _ = measure_noise_jacobian(
        run.tail_client,
        lambda logits: logits @ weights,
        score_count=score_count,
        probes_per_score=select_probes_per_score(score_count, image_count),
        batch_size=select_batch_size(run.recipe, run.model.description, image_count),
        device=torch.device("cpu"),
        metrics=metrics,
        on_progress=partial(run.progress, "Fitting the bottleneck"),
    )
    run.tail_client.verify_pending_gradients()  # forged ones would select what the images reveal
    return jacobian
