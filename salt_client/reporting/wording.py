"""The labels and sentences that the terminal, the HTML reports and the JSON summaries share."""

from collections.abc import Mapping

from salt_client.artifacts.adapter import SavedAdapter
from salt_client.auditing.result import AuditResult
from salt_client.evaluation.rate_curve import RatePoint
from salt_client.remote.readout import SubsetReadout, reads_statistics
from salt_client.training.result import RateCurves, TrainingResult

READOUT_ONLY = "readout only"
ORIGINAL_UNAVAILABLE = "the model lacks these classes"


def describe_accuracies(adapter: SavedAdapter) -> dict[str, str]:
    """Return what each accuracy measures, by its JSON key."""
    codec_suffix = ", transform codec" if adapter.transform else ""
    if adapter.transmission_stats.has_bottleneck:
        codec_suffix = ", bottleneck"
    return {
        "original": "model as served",
        "untrained": READOUT_ONLY,
        "adapted": f"saved model: {'adapter and readout' if adapter.architecture else 'no adapter'}{codec_suffix}",
        "device_only": "the device with no server, as with --fallback",
    }


def describe_readout(adapter: SavedAdapter) -> str:
    """Return the kind of the readout, as a noun phrase."""
    if isinstance(adapter.readout, SubsetReadout):
        return "a subset of the model's logits"
    if reads_statistics(adapter.readout, len(adapter.model.classes)):
        return "a linear probe on the logits and on statistics of the features"
    return "a linear probe on the logits"


def describe_reliability(result: TrainingResult) -> str:
    """Return the sentence that gives the calibration error and the fraction of unknown test images."""
    return (
        f"The expected calibration error is {result.calibration_error:.3f}, "
        f"and {result.unknown_fraction:.1%} of the test images are marked unknown."
    )


def describe_prediction_cost(result: TrainingResult) -> str:
    """Return the sentences that give the bytes and the device's compute for one prediction."""
    adapter = result.adapter
    sentence = f"A prediction uploads {result.prediction_bytes:,.0f} bytes"
    if adapter.setup_bytes:
        sentence += f", once the server has the decoder of {adapter.setup_bytes / 1e3:,.0f} kB"
    if result.device_mac_fraction is None:
        return f"{sentence}."
    return (
        f"{sentence}. Split at {adapter.model.split}, "
        f"the device computes {result.device_mac_fraction:.0%} of the model's multiply-adds."
    )


def label_rate_curves(curves: RateCurves) -> dict[str, tuple[RatePoint, ...]]:
    """Return each curve by its label."""
    return {"adapted": curves.transform, "WebP": curves.webp}


def describe_balanced_accuracy(balanced_accuracy: float) -> str:
    """Return a sentence that gives and defines `balanced_accuracy`."""
    return f"Balanced accuracy, the mean over classes: {balanced_accuracy:.1%}."


def describe_untested_classes(per_class: Mapping[str, float | None], max_class_count: int) -> str:
    """Return a note that names up to `max_class_count` classes with no test image, or "" if there are none."""
    untested = [name for name, accuracy in per_class.items() if accuracy is None]
    if not untested:
        return ""
    names = ", ".join(untested[:max_class_count]) + (", ..." if len(untested) > max_class_count else ".")
    tested_count = len(per_class) - len(untested)
    return f"The result covers {tested_count:,} of {len(per_class):,} classes. No test images: {names}"


def describe_stage(stage: str, *, is_emulated: bool) -> str:
    """Return the label of a stage of a training step."""
    if stage == "wire" and is_emulated:
        return "wire (emulated)"
    return "server queue" if stage == "queue" else stage


def describe_most_transmitted_images(result: AuditResult) -> str:
    """Return a sentence that defines the most transmitted images."""
    fraction = result.adapter.transmission_stats.unadapted_fraction
    return f"The most transmitted images are the {fraction:.0%} that training also sent with no adapter."


def describe_label_leakage(result: AuditResult) -> str:
    """Return the sentences that separate what the gradients reveal from what any prediction does."""
    leakage = result.label_leakage
    sentences = ["Labels stay on the device, but they still leak."]
    if leakage.gradients is not None:
        remedy = "" if result.adapter.transmission_stats.hides_labels else ", which train --hide-labels prevents"
        sentences.append(f"Training's gradients reveal {leakage.gradients:.0%}{remedy}.")
    if leakage.predictions is not None:
        sentences.append(f"The features and the server's own logits reveal {leakage.predictions:.0%}.")
    return " ".join(sentences)


def describe_audit_limits(result: AuditResult) -> str:
    """Return the caveats that apply to the audit's figures."""
    if max(point.ssim for point in result.sweep) <= result.floor.ssim:
        return "This audit is inconclusive: no attack beat the floor at any noise level. Give more images or --steps."
    caveat = "An attacker with more images or more compute may do better."
    if not result.training_images_excluded:
        caveat += " The accuracy may include training images, which an export cannot identify."
    return caveat
