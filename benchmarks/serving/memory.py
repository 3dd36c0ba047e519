"""python -m benchmarks.serving.memory records the server's resident memory over many predictions."""

import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.processes import record_result
from benchmarks.serving.backend import load_benchmark_model
from benchmarks.serving.contenders import Contender
from benchmarks.serving.servers import ServerProcess
from benchmarks.serving.settings import MODEL_SYNTAX, ModelOptions, PeerConfig, RunSettings, divide_cores
from benchmarks.serving.workload import Workload

_DEVICE_COUNTS = (1, 16, 64, 256, 256, 256)  # each round reconnects, and has other batch sizes
_ROUND_SECONDS = 10.0
_TIMEOUT_SECONDS = 900.0


def main(
    model: Annotated[ModelOptions, typer.Option(help=MODEL_SYNTAX, parser=ModelOptions.parse)],
    calls: Annotated[int, typer.Option(min=1, help="The minimum number of predictions.")] = 1_000_000,
    out: Path = Path("benchmarks/results/serving-memory.json"),
) -> None:
    """Record the call count and the memory after each round of load."""
    settings = RunSettings(*divide_cores(None), timeout_seconds=_TIMEOUT_SECONDS)
    with tempfile.TemporaryDirectory() as directory:
        config = PeerConfig(model, settings, directory)
        workload = Workload(*load_benchmark_model(model, settings.device), config)
        with closing(ServerProcess("salt", config)) as server:
            server.wait_until_ready(time.monotonic() + _TIMEOUT_SECONDS)
            contender = Contender(server, "features", workload, settings)
            contender.warm_up()
            call_count = 0
            memory_by_call_count = {}
            while call_count < calls:
                for device_count in _DEVICE_COUNTS:
                    seconds = _ROUND_SECONDS if device_count > 1 else 1.0
                    call_count += contender.measure_calls("features", device_count, seconds, None)["calls"]
                memory_by_call_count[call_count] = round(server.get_memory_mb(), 1)
                record_result(out, Path(model.source).name, {"memory_mb_by_call_count": memory_by_call_count})


if __name__ == "__main__":
    typer.run(main)
