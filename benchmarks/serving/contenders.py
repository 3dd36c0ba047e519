"""The measurements of one server: batching sweeps, predictions at each device count, and gradients."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from benchmarks.serving.clients import GrpcClient, HttpClient
from benchmarks.serving.load import Target, measure_load
from benchmarks.serving.servers import ServerProcess
from benchmarks.serving.settings import DEVICE_COUNTS, MAX_P99_MS, Batching, RunSettings, format_query, select_median
from benchmarks.serving.workload import Workload
from salt_common.protocol.generated import tail_pb2 as pb

_PEER_KINDS = ("features", "webp", "features-float", "webp-float")
CONTENDERS = {
    "salt": ("salt", "features"),
    **{f"{server}-{kind}": (server, kind) for server in ("litserve", "ray") for kind in _PEER_KINDS},
}
"""The server and the kind of request of each contender. The `-float` kinds run only where SALT's tail is in int8."""

# The first is used without --tune. LitServe's timeout also bounds the time spent reading requests that are already
# queued, and its workers poll without sleeping at 0. Ray Serve takes all queued requests at any timeout.
_CANDIDATES = {
    "litserve": (Batching(32, 0.01), Batching(2, 0.002), Batching(8, 0.002), Batching(128, 0.0), Batching(128, 0.03)),
    "ray": (Batching(32, 0.0), Batching(2, 0.0), Batching(8, 0.0), Batching(128, 0.002), Batching(128, 0.01)),
}
_MAX_BATCH_SECONDS = 1.0  # larger batches are not tried, since they have no overhead left to amortize
_MAX_REPEATED_LATENCY_MS = 5000  # each repetition waits twice that long, to fill and to drain the queue
_P99_SEARCH_STEP_COUNT = 4
_P99_SEARCH_MARGIN = 0.95
_TUNING_FRACTION = 0.3


@dataclass(frozen=True)
class Contender:
    server: ServerProcess
    kind: str
    workload: Workload
    settings: RunSettings

    def run_measurements(self) -> Iterator[dict[str, Any]]:
        """Yields the results so far after each measurement."""
        seconds = self.settings.seconds
        results: dict[str, Any] = {"process_count": self.server.get_process_count(), "predictions": []}
        candidates = _CANDIDATES.get(self.server.name)
        batching = candidates[0] if candidates else None
        if not candidates:
            self.warm_up()
        elif self.settings.tune:
            sweep = self._sweep_batching(candidates)
            batching = max(sweep, key=lambda candidate: sweep[candidate]["samples_per_second"])
            results["tuning"] = list(sweep.values())
        yield results
        for device_count in DEVICE_COUNTS:
            measurements = []
            for _ in range(self.settings.round_count):
                if not measurements or measurements[0]["p50_ms"] < _MAX_REPEATED_LATENCY_MS:
                    measurements.append(self.measure_calls(self.kind, device_count, seconds, batching))
                yield results
            results["predictions"].append(select_median(measurements))
        if self.kind == "features":
            unbatched = Batching(1, 0.001) if candidates else None  # each request is already a batch
            measurements = []
            for _ in range(self.settings.round_count):
                measurements.append(
                    self.measure_calls("gradient", self.settings.gradient_device_count, seconds, unbatched)
                )
                yield results
            results["gradients"] = select_median(measurements)
        results["p99_search"] = []
        for measurement in self._search_device_count(results["predictions"], batching):
            results["p99_search"].append(measurement)
            yield results
        yield results

    def _sweep_batching(self, candidates: Sequence[Batching]) -> dict[Batching, dict[str, Any]]:
        """Measures each candidate with enough devices to keep a second batch waiting."""
        sweep = {}
        rate = math.inf
        for candidate in sorted(candidates, key=lambda candidate: candidate.max_batch_size):
            sample_count = candidate.max_batch_size * self.settings.peer_worker_count
            if sample_count <= _MAX_BATCH_SECONDS * rate:
                device_count = min(2 * sample_count, max(DEVICE_COUNTS))
                seconds = _TUNING_FRACTION * self.settings.seconds
                sweep[candidate] = self.measure_calls(self.kind, device_count, seconds, candidate)
                rate = sweep[candidate]["samples_per_second"]
        return sweep

    def _search_device_count(self, measurements: list[dict[str, Any]], batching: Batching | None) -> Iterator[dict]:
        """Yields further measurements, which approach the most devices whose p99 is within MAX_P99_MS."""
        p99_by_count = {measurement["devices"]: measurement["p99_ms"] for measurement in measurements}
        for _ in range(_P99_SEARCH_STEP_COUNT):
            low = max((count for count, p99 in p99_by_count.items() if p99 <= MAX_P99_MS), default=None)
            high = min((count for count in p99_by_count if low and count > low), default=None)
            if low is None or high is None:
                break
            p99_range = (p99_by_count[low], p99_by_count[high])
            device_count = int(np.interp(_P99_SEARCH_MARGIN * MAX_P99_MS, p99_range, (low, high)))
            if device_count in p99_by_count:
                break
            measurement = self.measure_calls(self.kind, device_count, self.settings.seconds, batching)
            p99_by_count[device_count] = measurement["p99_ms"]
            yield measurement

    def warm_up(self) -> None:
        """Uploads the decoder to each of SALT's workers, which get connections at random. Peers warm up at start-up."""
        device_count = min(16 * self.settings.salt_worker_count, max(DEVICE_COUNTS))
        self.measure_calls("upload", device_count, _TUNING_FRACTION * self.settings.seconds, None)

    def measure_calls(self, kind: str, device_count: int, seconds: float, batching: Batching | None) -> dict[str, Any]:
        """`batching` is None for SALT."""
        samples_per_call = self.settings.gradient_batch_size if kind == "gradient" else 1
        if batching:
            # A peer must not wait for more requests than its share of the devices can send.
            devices_per_worker = math.ceil(device_count / self.settings.peer_worker_count)
            batch_size = min(batching.max_batch_size, self.settings.peer_max_batch_size, devices_per_worker)
            batching = Batching(batch_size, batching.timeout_seconds)
            path = f"/predict?{format_query(kind, batching)}"
            bodies = self.workload.bodies[kind.removesuffix("-float")]
            target = Target(HttpClient, self.server.ports, path, bodies, samples_per_call)
        else:
            path = "/salt.v1.Tail/" + ("Backward" if kind == "gradient" else "Forward")
            target = Target(GrpcClient, self.server.ports, path, self.workload.salt_bodies[kind], samples_per_call)
        statistics, responses = measure_load(target, device_count, seconds, self.settings, self.server.get_cpu_seconds)
        tensors = [(index, self._parse_response(kind, body)) for index, body in responses]
        agreement = self.workload.check_responses(kind, tensors)
        return statistics | agreement | ({"batching": asdict(batching)} if batching else {})

    def _parse_response(self, kind: str, body: bytes) -> pb.Tensor:
        if self.server.name != "salt":
            return pb.Tensor.FromString(body)
        if kind == "gradient":
            return pb.BackwardResponse.FromString(body).gradient
        return pb.ForwardResponse.FromString(body).logits
