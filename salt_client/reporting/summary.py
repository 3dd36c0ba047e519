"""The documents that the commands print with `--json`."""

from dataclasses import asdict
from typing import Any

from salt_client.auditing.result import AuditResult, find_worst_single_transmission_ssim
from salt_client.reporting.wording import describe_audit_limits
from salt_client.training.result import TrainingResult


def summarize_training(result: TrainingResult) -> dict[str, Any]:
    """Return the document that `salt-client train --json` prints."""
    guarantee = result.guarantee
    return {
        "accuracy": asdict(result.accuracy),
        "intervals": result.intervals,
        "per_class": result.per_class,
        "comparison": asdict(result.comparison)
        | {"p_value": result.comparison.p_value, "significant": result.comparison.is_significant},
        "adapter_kept": result.adapter.architecture is not None,
        "readout": result.adapter.readout.kind,
        "classes": result.adapter.classes,
        "images": result.images,
        "warnings": result.warnings,
        "training": asdict(result.training),
        "prediction": {"bytes_up": result.prediction_bytes, "setup_bytes": result.adapter.setup_bytes},
        "calibration_error": result.calibration_error,
        "unknown_fraction": result.unknown_fraction,
        "split": result.adapter.model.split,
        "device_mac_fraction": result.device_mac_fraction,
        "rate_curves": result.rate_curves and asdict(result.rate_curves),
        "privacy": guarantee and asdict(guarantee),
        "transmissions": asdict(result.adapter.transmission_stats),
        "history": [asdict(epoch) for epoch in result.history],
        "latency": result.latency and asdict(result.latency),
    }


def summarize_audit(result: AuditResult) -> dict[str, Any]:
    """Return the document that `salt-client audit --json` prints."""
    return {
        "accuracy": result.accuracy,
        "training_images_excluded": result.training_images_excluded,
        "inversion": _summarize_inversion(result),
        "transmissions": asdict(result.adapter.transmission_stats),
        "labels": {name: asdict(metrics) for name, metrics in result.labels.items()},
        "label_leakage": asdict(result.label_leakage),
        "property": _summarize_property_inference(result),
        "sweep": [asdict(point) for point in result.sweep],
        "privacy": result.guarantee and asdict(result.guarantee),
        "images": result.images,
        "caveat": describe_audit_limits(result),
    }


def _summarize_inversion(result: AuditResult) -> dict[str, Any]:
    attacks = {name: {"ssim": metrics.ssim, "psnr": metrics.psnr} for name, metrics in result.inversion.items()}
    return attacks | {
        "worst_ssim": result.worst_ssim,
        "worst_single_transmission_ssim": find_worst_single_transmission_ssim(result.attacks),
        "floor_ssim": result.floor.ssim,
        "floor_psnr": result.floor.psnr,
    }


def _summarize_property_inference(result: AuditResult) -> dict[str, Any] | None:
    """Return each attack's metrics by name, beside those of the most accurate attack, or None if no attack ran."""
    if not result.attributes:
        return None
    attacks = {name: asdict(metrics) for name, metrics in result.attributes.items()}
    return attacks | max(attacks.values(), key=lambda metrics: metrics["accuracy"])
