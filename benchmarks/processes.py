"""Starts a benchmark's servers and commands, and records its results."""

import functools
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.metadata import packages_distributions, version
from pathlib import Path
from typing import Any

import torch

from salt_common.nn.devices import select_compute_dtype


def build_module_command(module: str, *arguments: object) -> list[str]:
    """Return the command that runs `module` with this interpreter."""
    return [sys.executable, "-m", module, *map(str, arguments)]


@contextmanager
def start_server_process(command: Sequence[str]) -> Iterator[tuple[int, str]]:
    """Yield the server's process id and the address that ends its first line. On exit, kill it and its children."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            yield process.pid, process.stdout.readline().split()[-1]
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def run_server(command: Sequence[str]) -> Iterator[str]:
    """Yield the address of the server that `command` starts."""
    with start_server_process(command) as (_, address):
        yield address


def record_result(path: Path, key: str, result: Any) -> None:
    """Set one key of a results file, and keep the others."""
    print(key, result, file=sys.stderr, flush=True)
    results = json.loads(path.read_text()) if path.exists() else {}
    results |= {"hardware": describe_hardware(), key: result}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(results, indent=1) + "\n")


def run_json_command(command: Sequence[str]) -> Any:
    """Run `command`, and return the JSON on the last line of its output."""
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1])


def run_with_peak_memory(command: Sequence[str]) -> tuple[Any, int]:
    """Run `command`, and return its JSON output and its peak resident memory in MB."""
    peak_mb = 0
    with (
        tempfile.TemporaryFile() as output,
        subprocess.Popen(command, stdout=output, stderr=subprocess.DEVNULL) as process,
    ):
        # The peak that wait4 reports would include this process's memory at the time of the fork.
        while process.poll() is None:
            peak_mb = read_memory_mb(process.pid, "VmHWM") or peak_mb
            time.sleep(0.2)
        output.seek(0)
        return json.load(output), round(peak_mb)


def read_memory_mb(pid: int, field: str) -> float:
    """Return a field of /proc/PID/status in MB, or 0 for a process that has exited."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) * 1024 / 1e6 for line in lines if line.startswith(field)), 0.0)


@functools.cache
def describe_hardware() -> dict[str, Any]:
    """Return the processor and the library versions, which are stored beside each result."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return {
        "cpu": next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine()),
        "cores": len(os.sched_getaffinity(0)),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "bf16": select_compute_dtype(torch.device("cpu")) == torch.bfloat16,
        "python": platform.python_version(),
        **{package: version(package) for package in ("torch", "grpcio")},
        "onnxruntime": version(packages_distributions()["onnxruntime"][0]),  # or onnxruntime-gpu
    }
