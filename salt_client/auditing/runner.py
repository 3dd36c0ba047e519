"""Runs an audit: measures accuracy, runs the registered attacks, and sweeps the noise level."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from salt_client.artifacts.adapter import SavedAdapter
from salt_client.auditing.attacks.base import ATTACKS
from salt_client.auditing.attribute_file import read_attributes
from salt_client.auditing.context import AttackContext, create_attack_context
from salt_client.auditing.metrics import EXAMPLE_COUNT, InferenceMetrics, ReconstructionMetrics
from salt_client.auditing.noise_sweep import sweep_noise
from salt_client.auditing.result import AttackResult, AuditResult, NoiseSweepPoint, find_worst_single_transmission_ssim
from salt_client.data.preparation import DataSplits, exclude_training_images, prepare_data_splits
from salt_client.evaluation import fisher_information
from salt_client.evaluation.accuracy import create_predictor_evaluator, load_evaluation_dataset
from salt_client.evaluation.evaluator import subsample_evenly
from salt_client.inference.predictor import Predictor
from salt_client.inference.split_model import SplitModel
from salt_common.data.class_names import require_names
from salt_common.data.loading import DataSource
from salt_common.errors import InputError
from salt_common.nn.devices import configure_malloc, select_device
from salt_common.utils.progress import Progress, ignore_progress
from salt_common.utils.validation import check_range

NOISY_STEP_COUNT = 700
_CLEAN_STEP_COUNT = 1200  # a decoder of clean features keeps improving for longer
_SWEEP_STEP_COUNT = 420


def audit(
    model: SplitModel,
    data: DataSource,
    adapter: SavedAdapter,
    *,
    classes: Sequence[str] | None = None,
    attribute: str | Path | None = None,
    attacks: Sequence[str] | None = None,
    steps: int | None = None,
    send_weaker: bool = False,
    progress: Progress = ignore_progress,
) -> AuditResult:
    """Audit `adapter` on `data`. `salt_client.audit` documents the arguments and the exceptions."""
    if steps is not None:
        check_range("steps", steps, 1)
    attack_names = _select_attack_names(attacks)
    configure_malloc()
    predictor = Predictor(model, adapter)
    dataset = load_evaluation_dataset(data, classes, adapter)
    channel = replace(predictor.tail_client.channel, loss_rate=adapter.channel.loss_rate)
    preprocessing = adapter.preprocessing.fit_white_levels(dataset.train.images)
    with prepare_data_splits(dataset, preprocessing, progress) as all_splits:
        splits = _select_test_images(all_splits, adapter, dataset.name)
        attributes = read_attributes(Path(attribute), splits.images) if attribute else {}
        require_names(splits.classes, predictor.readout.classes, adapter.name)
        evaluator = create_predictor_evaluator(predictor, splits, progress).replace_channel(loss_rate=channel.loss_rate)
        readout_inputs = evaluator.compute_readout_inputs(splits.test, "Testing")
        predictions = evaluator.apply_readout(predictor.readout, readout_inputs, splits.test)
        accuracy = predictions.accuracy

        context = create_attack_context(
            predictor,
            splits,
            adapter.model.feature_shape,
            step_count=steps or (NOISY_STEP_COUNT if channel.is_randomized else _CLEAN_STEP_COUNT),
            device=select_device(model.device),
            has_bottleneck=adapter.transmission_stats.has_bottleneck,
            progress=progress,
        )
        context = replace(
            context,
            transmission_stats=adapter.transmission_stats,
            test_logits=readout_inputs[:, : len(adapter.model.classes)],
            test_scores=predictions.scores,
            attributes=attributes,
        )
        results = run_attacks(context, attack_names, progress)

        audited_point = NoiseSweepPoint(channel.noise, accuracy, find_worst_single_transmission_ssim(results))
        sweep: tuple[NoiseSweepPoint, ...] = (audited_point,)
        if attacks is None:
            sweep = sweep_noise(
                context,
                evaluator,
                audited_point,
                adapter.model,
                step_count=steps or _SWEEP_STEP_COUNT,
                send_weaker=send_weaker,
                progress=progress,
            )
        pixels = splits.images[subsample_evenly(splits.test, fisher_information.IMAGE_COUNT)]

    audited_adapter = replace(adapter, channel=channel)
    information = fisher_information.estimate_adapter_information(
        audited_adapter, predictor.head, predictor.adapt, pixels
    )
    task = context.task
    return AuditResult(
        adapter=audited_adapter,
        data=dataset.name,
        images={"auxiliary": len(task.auxiliary_indices), "target": len(task.target_indices), "test": len(splits.test)},
        accuracy=accuracy,
        originals=task.images[task.target_indices[:EXAMPLE_COUNT]],
        attacks=results,
        floor=task.score_mean_image_baseline(),
        sweep=sweep,
        guarantee=channel.compute_privacy_guarantee(adapter.model.feature_norm, information),
    )


def run_attacks(
    context: AttackContext, names: Sequence[str], progress: Progress = ignore_progress
) -> dict[str, AttackResult]:
    """Run the named attacks whose requirements `context` satisfies, and return their results by name.

    Raises:
        InputError: A name is not registered, or an attack did not return metrics.
    """
    results = {}
    for index, name in enumerate(names):
        progress("Attacking", index, len(names))
        attack = ATTACKS.get_class(name)()
        if not all(map(context.satisfies, attack.requires)):
            continue
        metrics = attack.run(context)
        if not isinstance(metrics, ReconstructionMetrics | InferenceMetrics):
            raise InputError(
                f"The attack {name!r} returned {type(metrics).__name__}. "
                "Return ReconstructionMetrics, as context.task.score() does, or InferenceMetrics."
            )
        results[name] = AttackResult(attack.title, attack.requires, metrics)
    progress("Attacking", len(names), len(names))
    return results


def _select_attack_names(requested_names: Sequence[str] | None) -> list[str]:
    """Return all attacks, or the requested ones and `knows_adapter`, so that there is always an SSIM to report."""
    if requested_names is None:
        return list(ATTACKS)
    for name in requested_names:
        ATTACKS.get_class(name)  # raises for an unknown name
    return [name for name in ATTACKS if name in (*requested_names, "knows_adapter")]


def _select_test_images(splits: DataSplits, adapter: SavedAdapter, dataset_name: str) -> DataSplits:
    """Return `splits` with only the test images that `adapter` was not trained on."""
    test_indices = exclude_training_images(splits.test, splits.images, adapter.training_digests.tolist())
    if len(test_indices) < 2:
        raise InputError(
            f"{dataset_name} has {len(test_indices)} test images that the adapter was not trained on. Give at least 2."
        )
    return replace(splits, test=test_indices)
