"""Formats results as tables of strings, which the terminal and the HTML reports both render."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from salt_client.auditing.metrics import ReconstructionMetrics
from salt_client.auditing.result import AuditResult, NoiseSweepPoint
from salt_client.auditing.threat_model import Requirement
from salt_client.evaluation.latency import Latency
from salt_client.reporting.wording import READOUT_ONLY, label_rate_curves
from salt_client.training.result import DropRatePoint, RateCurves, TrainingStats


@dataclass(frozen=True)
class Table:
    """A header and rows. The first cell of a row is its label."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def format_interval(interval: tuple[float, float]) -> str:
    """Return a confidence interval of an accuracy, in percent."""
    return f"{interval[0]:.1%} – {interval[1]:.1%}"


def format_training_stats(stats: TrainingStats) -> dict[str, str]:
    """Return the cost of training, by label."""
    columns = {
        "epochs": f"{stats.epochs:,}",
        "samples": f"{stats.samples:,}",
        "seconds": f"{stats.seconds:,.1f}",
        "MB up": f"{stats.bytes_up / 1e6:,.1f}",
        "MB down": f"{stats.bytes_down / 1e6:,.1f}",
    }
    if stats.samples:
        columns["samples/s"] = f"{stats.samples / stats.seconds:,.0f}"
        columns["bytes/sample"] = f"{(stats.bytes_up + stats.bytes_down) / stats.samples:,.0f}"
    return columns


def build_class_accuracy_table(per_class: Mapping[str, float | None], max_class_count: int) -> Table:
    """Return the `max_class_count` least accurate classes, lowest first. Classes with no test image are omitted."""
    tested = {name: accuracy for name, accuracy in per_class.items() if accuracy is not None}
    lowest = sorted(tested, key=tested.__getitem__)[:max_class_count]
    title = "class" if len(lowest) == len(tested) else f"lowest {len(lowest)} of {len(tested):,} classes"
    return Table((title, "accuracy"), [(name, f"{tested[name]:.1%}") for name in lowest])


def build_drop_rate_table(curve: Sequence[DropRatePoint]) -> Table:
    """Return the accuracies at each drop rate."""
    rows = [(f"{100 * point.drop_rate:g}%", f"{point.untrained:.1%}", f"{point.adapted:.1%}") for point in curve]
    return Table(("drop rate", READOUT_ONLY, "adapted"), rows)


def build_size_table(curves: RateCurves) -> Table:
    """Return the accuracy at each size of a prediction."""
    rows = [
        (label, f"{point.bytes_up:,.0f}", f"{point.accuracy:.1%}")
        for label, points in label_rate_curves(curves).items()
        for point in points
    ]
    return Table(("", "bytes", "accuracy"), rows)


def build_transfer_time_table(latency: Latency) -> Table:
    """Return the modeled and the measured time on the wire, for one step and for all steps."""
    paper_label = f"paper's model (Eq. 10, 11): fp32 at {latency.bandwidth:g} Mbit/s"
    measured_label = "measured (emulated link)" if latency.emulated_rate else "measured"
    seconds = {
        paper_label: (latency.paper_model_seconds, latency.paper_model_total_seconds),
        "same model for the bytes sent": (latency.payload_model_seconds, latency.payload_model_total_seconds),
        measured_label: (latency.measured_seconds, latency.measured_total_seconds),
    }
    rows = [(label, f"{1e3 * step:,.1f}", f"{total:,.2f}") for label, (step, total) in seconds.items()]
    return Table(("transfer time", "one step, ms", f"{latency.steps:,} steps, s"), rows)


def list_reconstructions(result: AuditResult) -> list[tuple[str, ReconstructionMetrics]]:
    """Return the title and the metrics of each inversion attack: one transmission, then several, then the floor."""
    inversion = result.inversion
    names = sorted(inversion, key=lambda name: Requirement.TRAINING_TRAFFIC in result.attacks[name].requires)
    return [*((result.attacks[name].title, inversion[name]) for name in names), ("floor: the mean image", result.floor)]


def build_inversion_table(result: AuditResult) -> Table:
    """Return the SSIM and the PSNR of each entry of `list_reconstructions`."""
    rows = [(title, f"{metrics.ssim:.2f}", f"{metrics.psnr:.1f}") for title, metrics in list_reconstructions(result)]
    return Table(("inversion attack", "SSIM", "PSNR, dB"), rows)


def build_inference_table(result: AuditResult) -> Table:
    """Return the accuracy of each attack that infers labels or the attribute."""
    rows = [
        (result.attacks[name].title, f"{metrics.accuracy:.1%}", f"{metrics.chance:.1%}")
        for name, metrics in (result.labels | result.attributes).items()
    ]
    return Table(("inference attack", "accuracy", "chance"), rows)


def build_noise_sweep_table(sweep: Sequence[NoiseSweepPoint]) -> Table:
    """Return the SSIM and the accuracy at each noise level."""
    rows = [
        (
            f"{point.noise:g}",
            f"{point.ssim:.2f}",
            "needs --send-weaker" if point.accuracy is None else f"{point.accuracy:.1%}",
        )
        for point in sweep
    ]
    return Table(("noise", "SSIM of one transmission", "accuracy"), rows)
