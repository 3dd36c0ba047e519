"""Prints results on stdout, as tables and sentences."""

from collections.abc import Mapping

from salt_client.auditing.result import AuditResult
from salt_client.evaluation.accuracy import Evaluation
from salt_client.evaluation.latency import Latency
from salt_client.reporting import tables, wording
from salt_client.training.result import TrainingResult
from salt_common.utils.console import escape_control_characters, print_table

_MAX_LISTED_CLASSES = 12


def print_training(result: TrainingResult) -> None:
    """Print the accuracies, the privacy guarantee, the cost and the latency of a training run."""
    print()
    _print_accuracies(result)
    print(f"\nTested on {result.images['test']:,} images, at {result.adapter.channel}.")
    print(f"The readout is {wording.describe_readout(result.adapter)}.")
    print(escape_control_characters(wording.describe_prediction_cost(result)))
    print(wording.describe_reliability(result))
    print(result.decision)
    print(f"{result.comparison.statement}\n")
    _print_class_accuracies(result.accuracy.balanced, result.per_class)
    print()
    if result.guarantee:
        print(f"{result.guarantee.statement} Run salt-client audit to measure the leakage.\n")
    stats = tables.format_training_stats(result.training)
    print_table(list(stats), [list(stats.values())], text_column_count=0)
    if result.latency:
        print()
        print_latency(result.latency)


def print_evaluation(evaluation: Evaluation) -> None:
    """Print the overall and the per-class accuracy of an evaluation."""
    print(
        f"Accuracy {evaluation.accuracy:.1%} (95% interval {tables.format_interval(evaluation.interval)}) on "
        f"{evaluation.samples:,} images, at {100 * evaluation.loss_rate:g}% drop rate, noise {evaluation.noise:g}.\n"
    )
    _print_class_accuracies(evaluation.balanced_accuracy, evaluation.per_class)
    if evaluation.training_images_excluded is False:
        print("An export cannot check whether these images were trained on. Its source adapter can.")


def print_audit(result: AuditResult) -> None:
    """Print the result of each attack, and the noise sweep."""
    print(f"\nAccuracy {result.accuracy:.1%} on {result.images['test']:,} images, at {result.adapter.channel}.\n")
    _print_table(tables.build_inversion_table(result))
    print(f"\n{wording.describe_most_transmitted_images(result)}")
    print(f"{wording.describe_audit_limits(result)}\n")
    _print_table(tables.build_inference_table(result))
    print(f"\n{wording.describe_label_leakage(result)}\n")
    _print_table(tables.build_noise_sweep_table(result.sweep))
    if result.guarantee:
        print(f"\n{result.guarantee.statement}")


def print_latency(latency: Latency) -> None:
    """Print the time of each stage of a step, and the measured transfer time beside the modeled one."""
    stage_labels = [wording.describe_stage(stage, is_emulated=bool(latency.emulated_rate)) for stage in latency.stages]
    rows = [
        [percentile, *(f"{1e3 * seconds[percentile]:,.1f}" for seconds in latency.stages.values())]
        for percentile in ("p50", "p95")
    ]
    print_table([f"ms, batch of {latency.batch_size}", *stage_labels], rows)
    print()
    _print_table(tables.build_transfer_time_table(latency))
    print(f"\n{latency.verdict}")


def _print_accuracies(result: TrainingResult) -> None:
    descriptions = wording.describe_accuracies(result.adapter)
    rows = []
    for key, interval in result.intervals.items():
        if interval is None:
            rows.append((key, wording.ORIGINAL_UNAVAILABLE, "", ""))
        else:
            accuracy = getattr(result.accuracy, key)
            rows.append((key, descriptions[key], f"{accuracy:.1%}", tables.format_interval(interval)))
    print_table(("", "", "test accuracy", "95% interval"), rows, text_column_count=2)


def _print_class_accuracies(balanced_accuracy: float, per_class: Mapping[str, float | None]) -> None:
    _print_table(tables.build_class_accuracy_table(per_class, _MAX_LISTED_CLASSES))
    print(f"\n{wording.describe_balanced_accuracy(balanced_accuracy)}")
    untested_note = wording.describe_untested_classes(per_class, _MAX_LISTED_CLASSES)
    if untested_note:
        print(escape_control_characters(untested_note))


def _print_table(table: tables.Table) -> None:
    print_table(table.header, table.rows)
