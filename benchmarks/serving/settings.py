"""The options of a run, and the parts of them that are sent to the peers' processes."""

import functools
import json
import os
import statistics
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode

import typer

LOOPBACK = "127.0.0.1"
DEVICE_COUNTS = (1, 16, 256)
MAX_P99_MS = 50.0
MODEL_SYNTAX = "SOURCE,data=DATA[,split=NAME][,bytes=SIZE][,precision=fp32|int8][,weights=FILE]"


@dataclass(frozen=True)
class ModelOptions:
    """`data` holds the request images, and `bytes` is their mean size after the transform, or 0 for the scalar codec.

    The other fields are options of `salt-server serve`. `precision` is fp32 or int8.
    """

    source: str
    data: str
    split: str | None = None
    weights: str | None = None
    precision: str | None = None
    bytes: int = 0

    @classmethod
    def parse(cls, text: str) -> "ModelOptions":
        source, *fields = text.split(",")
        try:
            values = dict(field.split("=", 1) for field in fields)
            return cls(source, bytes=int(values.pop("bytes", 0)), **values)
        except (TypeError, ValueError):
            raise typer.BadParameter(f"expected {MODEL_SYNTAX}, got {text!r}.") from None


def divide_cores(load_core_count: int | None) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the cores of the servers and those of the load, which are a quarter by default."""
    cores = tuple(sorted(os.sched_getaffinity(0)))
    load_core_count = load_core_count or max(len(cores) // 4, 1)
    if load_core_count >= len(cores):
        raise typer.BadParameter(f"--load-cores must be below the core count {len(cores)}, got {load_core_count}.")
    return cores[:-load_core_count], cores[-load_core_count:]


@dataclass(frozen=True)
class RunSettings:
    """What every contender gets. `server_cores` and `load_cores` are disjoint."""

    server_cores: tuple[int, ...]
    load_cores: tuple[int, ...]
    device: str = "cpu"
    salt_worker_count: int = 1
    salt_options: tuple[str, ...] = ()
    peer_worker_count: int = 1
    api_server_count: int = 1
    gradient_batch_size: int = 1
    gradient_device_count: int = 1
    seconds: float = 2.0
    round_count: int = 1
    tune: bool = False
    timeout_seconds: float = 60.0

    @property
    def peer_thread_count(self) -> int:
        return max(len(self.server_cores) // self.peer_worker_count, 1)

    @property
    def peer_max_batch_size(self) -> int:
        return min(max(DEVICE_COUNTS) // self.peer_worker_count, 128)


@dataclass(frozen=True)
class PeerConfig:
    """The command-line argument of a peer's server."""

    model: ModelOptions
    settings: RunSettings
    temporary_directory: str

    @property
    def decoder_path(self) -> Path:
        """The file of the workload's decoder, which is written before the first request."""
        return Path(self.temporary_directory, "decoder")

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "PeerConfig":
        fields = json.loads(text)
        return cls(ModelOptions(**fields["model"]), RunSettings(**fields["settings"]), fields["temporary_directory"])


@dataclass(frozen=True)
class Batching:
    """A peer's dynamic batching settings."""

    max_batch_size: int
    timeout_seconds: float


def select_median(measurements: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the measurement with the median rate, and the rates of all."""
    rates = [measurement["samples_per_second"] for measurement in measurements]
    return measurements[rates.index(statistics.median_low(rates))] | {"rates": [round(rate, 1) for rate in rates]}


def format_query(kind: str, batching: Batching) -> str:
    """Each request carries the batching settings, so that a sweep needs no restart of the peer."""
    return urlencode({"kind": kind, **asdict(batching)})


@functools.cache
def parse_query(query: bytes) -> tuple[str, Batching]:
    fields = dict(parse_qsl(query.decode()))
    return fields["kind"], Batching(int(fields["max_batch_size"]), float(fields["timeout_seconds"]))
