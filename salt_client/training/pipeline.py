"""A training run from data set to result: prepare, fit the baseline and the codec, fit the adapter, select and test."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from salt_client.artifacts.adapter import SavedAdapter
from salt_client.coding.basis import FittedTransform
from salt_client.data.split_history import SplitHistory
from salt_client.defenses.accounting import TransmissionStats
from salt_client.evaluation import fisher_information
from salt_client.evaluation.evaluator import subsample_evenly
from salt_client.inference.split_model import SplitModel
from salt_client.remote.transform import Transform
from salt_client.training import format_1
from salt_client.training.adapter_training import TrainingOutcome, train_adapter
from salt_client.training.baseline import Baseline, fit_baselines, measure_baseline
from salt_client.training.bottleneck_selection import attach_bottleneck
from salt_client.training.checkpoint import open_checkpoint
from salt_client.training.codec_selection import CodecSelection, select_codec
from salt_client.training.continuation import Continuation
from salt_client.training.device_compute import compute_device_mac_fraction, limit_adapter_width
from salt_client.training.device_model import fit_device_model, fit_logit_detector
from salt_client.training.final_evaluation import evaluate_test_set
from salt_client.training.model_selection import attach_adapter
from salt_client.training.preparation import RunContext, prepare_run
from salt_client.training.profiling import compute_latency_report, sum_training_stats
from salt_client.training.pruning_selection import attach_channel_pruning
from salt_client.training.recipe import DEFAULT, Recipe
from salt_client.training.result import TrainingResult
from salt_client.training.settings import TrainingSettings, resolve_settings
from salt_client.training.trainer import TrainingCost
from salt_common.channel.bandwidth_model import PAPER_BANDWIDTH
from salt_common.data.loading import DataSource, load_dataset
from salt_common.data.splitting import SplitIndices
from salt_common.utils.documents import dump_document
from salt_common.utils.progress import Progress, ignore_progress


def train(
    model: SplitModel,
    data: DataSource = None,
    *,
    classes: Sequence[str] | None = None,
    recipe: Recipe = DEFAULT,
    init_adapter: SavedAdapter | None = None,
    seed: int = 0,
    bandwidth: float = PAPER_BANDWIDTH,
    checkpoint: str | Path | None = None,
    resume: bool = True,
    progress: Progress = ignore_progress,
) -> TrainingResult:
    """Train an adapter for the model's channel. `salt_client.train` documents the arguments and the exceptions."""
    dataset = load_dataset(data, classes)
    continuation = None
    if init_adapter is not None:
        continuation = Continuation(init_adapter)
        continuation.check_dataset(dataset, allow_missing_classes=classes is not None)
        model = continuation.select_model(model, recipe)
        recipe = continuation.adjust_recipe(recipe)
    with open_checkpoint(checkpoint, resume=resume) as run_checkpoint, ExitStack() as exit_stack:
        cost = TrainingCost()
        # If no transform is accepted at an early split, retry at the served split, whose features are smaller.
        for split_model in (model, model.select_split(model.description.split)):
            exit_stack.close()
            run = exit_stack.enter_context(
                prepare_run(split_model, dataset, recipe, seed, run_checkpoint, progress, continuation)
            )
            run = attach_bottleneck(attach_channel_pruning(run), cost)
            served_baseline, reference = fit_baselines(run)
            codec = select_codec(run, reference, cost)
            if codec.transform or not run.early_split or continuation:
                break
        return _complete_run(run, served_baseline, codec, cost, dataset.name, bandwidth)


def _complete_run(
    run: RunContext,
    served_baseline: Baseline,
    codec: CodecSelection,
    cost: TrainingCost,
    data_name: str,
    bandwidth: float,
) -> TrainingResult:
    baseline = codec.baseline
    settings = run.checkpoint.settings or _resolve_settings(run, codec)
    outcome = train_adapter(run, codec, settings, cost)
    tail_client = replace(run.tail_client, codecs=settings.codecs)
    latency = None
    if settings.epochs:
        latency = compute_latency_report(outcome.cost.step_metrics, settings, tail_client, bandwidth)

    adapter = _create_saved_adapter(run, baseline, outcome, settings)
    evaluation = evaluate_test_set(served_baseline, outcome.selected, baseline.evaluator, outcome.transform, adapter)
    return TrainingResult(
        adapter=adapter,
        device_mac_fraction=compute_device_mac_fraction(run.model, adapter),
        recipe=settings.name,
        data=data_name,
        images={name: len(getattr(run.splits, name)) for name in ("train", "validation", "test")},
        warnings=run.splits.warnings,
        decision="\n".join([*_describe_settings(run, settings), outcome.reason]),
        training=sum_training_stats(outcome.cost, tail_client, len(outcome.history)),
        latency=latency,
        history=outcome.history,
        fisher_information=fisher_information.estimate_adapter_information(
            adapter,
            run.model.head_function,
            attach_adapter(baseline.evaluator, outcome.selected.adapter).adapt,
            run.splits.images[subsample_evenly(run.splits.test, fisher_information.IMAGE_COUNT)],
        ),
        **vars(evaluation),
    )


def _resolve_settings(run: RunContext, codec: CodecSelection) -> TrainingSettings:
    recipe = run.recipe
    model_info = run.model.description
    measurements = measure_baseline(run, codec.baseline)
    if run.continuation:
        new_fraction = run.continuation.compute_new_fraction(run.splits.images.digests[run.splits.train])
        measurements = replace(measurements, new_fraction=new_fraction)
    if run.bottleneck:
        measurements = replace(measurements, has_bottleneck=True)
    elif codec.transform:
        step = codec.transform.step if isinstance(codec.transform, FittedTransform) else None
        measurements = replace(measurements, has_transform=True, quantization_step=step)
        if run.early_split and not (run.continuation and run.continuation.adapter.architecture):
            recipe = limit_adapter_width(model_info, run.early_split, recipe, codec.transform.encoder.macs)
    inputs = (recipe, run.tail_client.channel, model_info, len(run.splits.train), measurements, run.seed)
    if run.checkpoint.format == 1:
        return format_1.migrate_settings(*inputs, run.checkpoint.choices)
    return replace(resolve_settings(*inputs), split=model_info.split, is_split_early=run.early_split is not None)


def _create_saved_adapter(
    run: RunContext, baseline: Baseline, outcome: TrainingOutcome, settings: TrainingSettings
) -> SavedAdapter:
    splits = run.splits
    selected = outcome.selected
    transform = outcome.transform
    history = run.continuation.history if run.continuation else SplitHistory()
    history = history.add_splits(SplitIndices(splits.train, splits.validation, splits.test), splits.images.digests)
    return SavedAdapter(
        model=run.model.description,
        preprocessing=baseline.feature_cache.preprocessing,
        classes=splits.classes,
        readout=selected.readout,
        channel=run.tail_client.channel,
        codec=run.tail_client.codecs.prediction,
        head=run.head,
        transform=transform and Transform(transform.encoder, transform.decoder, transform.is_redundant),
        architecture=selected.adapter.architecture if selected.adapter else None,
        weights=selected.adapter.get_numpy_state() if selected.adapter else {},
        device_model=fit_device_model(baseline),
        detector=fit_logit_detector(selected, baseline.images),
        training_digests=history.seen,
        validation_digests=history.validation,
        test_digests=history.test,
        nonce=run.tail_client.nonce,
        transmission_stats=_count_transmissions(run, baseline, len(outcome.history)),
        training=dump_document(settings),
    )


def _count_transmissions(run: RunContext, baseline: Baseline, epoch_count: int) -> TransmissionStats:
    splits = run.splits
    image_count = len(splits.train) + len(splits.validation) + len(splits.test)
    unadapted_fraction = (len(baseline.images.indices) + len(splits.test)) / image_count
    transmission_count = max(epoch_count, 1)
    if run.continuation:  # the readout of the initial adapter needs one more pass
        transmission_count += run.continuation.adapter.transmission_stats.transmission_count + 1
    hides_labels = run.recipe.hide_labels
    return TransmissionStats(
        transmission_count, unadapted_fraction, run.recipe.label_epsilon, hides_labels, run.bottleneck is not None
    )


def _describe_settings(run: RunContext, settings: TrainingSettings) -> list[str]:
    sentences = []
    if settings.normalization:
        sentences.append(
            "The images have low contrast, so the saved model normalizes it before the head. "
            "The validation figures include that, and `untrained` does not."
        )
    if run.uses_transform and not settings.transform:
        sentences.append("The transform codec cost accuracy, so the scalar codec is used.")
    if settings.label_epsilon:
        sentences.append(f"The training labels were randomized, at ε = {settings.label_epsilon:g}.")
    if run.bottleneck:
        sentences.append("Every transmission passed a bottleneck, also those for `original` and `untrained`.")
    if settings.hide_labels:
        sentences.append("The gradients hid the labels. The server's own logits still predict them.")
    return sentences
