"""Per-stage timing of training steps, and the comparison of the link with the paper's bandwidth model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from salt_client.transport.link_probe import LinkEstimate
from salt_common.channel.bandwidth_model import compute_paper_seconds, compute_transfer_seconds
from salt_common.utils.metrics import CallMetrics

STAGES = ("head", "adapter", "codec", "wire", "queue", "tail")


@dataclass(frozen=True)
class Latency:
    """The timing of training steps. Seconds and bytes are for one batch, unless their name says total.

    Attributes:
        stages: The median ("p50") and the 95th percentile ("p95") of the seconds in each of `STAGES`.
        batch_size: The number of samples in a step.
        steps: The number of timed steps.
        bandwidth: The modeled link's rate, in Mbit/s.
        emulated_rate: The rate in Mbit/s that the connection was throttled to, if any.
        bytes_up: The median bytes sent.
        bytes_down: The median bytes received.
        paper_model_seconds: The transfer time at `bandwidth` of float32 features and gradients, as in the paper.
        payload_model_seconds: The transfer time at `bandwidth` of `bytes_up` and `bytes_down`.
        measured_seconds: The median wire time of the steps that did not overlap, including round trips.
        ratio: `measured_seconds` divided by `payload_model_seconds`.
        round_trip_seconds: The round-trip time of the echo probes, or None if they gave no value.
        estimated_mbps: The link's rate according to the probes, or None if they gave no value.
        mbps_interval: The bounds of that estimate, or None. The upper bound is None if it is unbounded.
        probe_bytes: The traffic of the probes.
        agrees: Whether `mbps_interval` agrees with `bandwidth`, or None if that is inconclusive.
        paper_model_total_seconds: `paper_model_seconds` for all steps.
        payload_model_total_seconds: The transfer time at `bandwidth` of the bytes of all steps.
        measured_total_seconds: The wire time of all steps, including the time that overlapping steps wait.
    """

    stages: dict[str, dict[str, float]]
    batch_size: int
    steps: int
    bandwidth: float
    emulated_rate: float | None
    bytes_up: int
    bytes_down: int
    paper_model_seconds: float
    payload_model_seconds: float
    measured_seconds: float
    ratio: float
    round_trip_seconds: float | None
    estimated_mbps: float | None
    mbps_interval: tuple[float, float | None] | None
    probe_bytes: int
    agrees: bool | None
    paper_model_total_seconds: float
    payload_model_total_seconds: float
    measured_total_seconds: float

    @property
    def verdict(self) -> str:
        """A sentence that compares the measured link with `bandwidth`."""
        link = f"The link, emulated at {self.emulated_rate:g} Mbit/s," if self.emulated_rate else "The link"
        model = f"the {self.bandwidth:g} Mbit/s model"
        if self.mbps_interval is None or self.round_trip_seconds is None:
            return f"{link} was not compared with {model}: the server did not answer the probe."
        min_mbps, max_mbps = self.mbps_interval
        round_trip = f"a round trip takes {1e3 * self.round_trip_seconds:,.1f} ms"
        if self.agrees is None:
            return (
                f"{link} was not compared with {model}: {self.probe_bytes / 1e6:.2g} MB of probes were too few or too "
                f"irregular, but {round_trip}.\nsalt-client latency measures with larger payloads, best when idle."
            )
        disagreement = "is faster than" if min_mbps > self.bandwidth else "is slower than"
        relation = "agrees with" if self.agrees else disagreement
        rate = f"at least {min_mbps:,.1f}" if max_mbps is None else f"{min_mbps:,.2f} to {max_mbps:,.2f}"
        return f"{link} {relation} {model}: it carries {rate} Mbit/s, and {round_trip}."


def summarize_latency(
    steps: Sequence[CallMetrics],
    sequential_steps: Sequence[CallMetrics],
    *,
    feature_shape: Sequence[int],
    batch_size: int,
    bandwidth: float,
    emulated_rate: float | None,
    link_estimate: LinkEstimate | None,
    probe_bytes: int,
) -> Latency:
    """Summarize `steps`, of which `sequential_steps` overlapped no other. `Latency` describes the other arguments."""
    bytes_up = int(np.median([step.bytes_up for step in sequential_steps]))
    bytes_down = int(np.median([step.bytes_down for step in sequential_steps]))
    total_bytes = sum(step.bytes_up + step.bytes_down for step in steps)
    measured_seconds = float(np.median([step.seconds["wire"] for step in sequential_steps]))
    paper_seconds = compute_paper_seconds(feature_shape, batch_size, bandwidth)
    payload_seconds = compute_transfer_seconds(bytes_up + bytes_down, bandwidth)
    return Latency(
        stages={stage: _compute_percentiles([step.seconds[stage] for step in steps]) for stage in STAGES},
        batch_size=batch_size,
        steps=len(steps),
        bandwidth=bandwidth,
        emulated_rate=emulated_rate,
        bytes_up=bytes_up,
        bytes_down=bytes_down,
        paper_model_seconds=paper_seconds,
        payload_model_seconds=payload_seconds,
        measured_seconds=measured_seconds,
        ratio=measured_seconds / payload_seconds,
        round_trip_seconds=link_estimate.round_trip_seconds if link_estimate else None,
        estimated_mbps=link_estimate.mbps if link_estimate else None,
        mbps_interval=(link_estimate.min_mbps, link_estimate.max_mbps) if link_estimate else None,
        probe_bytes=probe_bytes,
        agrees=link_estimate.compare_bandwidth(bandwidth) if link_estimate else None,
        paper_model_total_seconds=len(steps) * paper_seconds,
        payload_model_total_seconds=compute_transfer_seconds(total_bytes, bandwidth),
        measured_total_seconds=sum(step.seconds["wire"] for step in steps),
    )


def _compute_percentiles(seconds: Sequence[float]) -> dict[str, float]:
    return {f"p{rank}": float(np.percentile(seconds, rank)) for rank in (50, 95)}
