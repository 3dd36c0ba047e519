"""Runs one case in a forked child, and checks its error, its duration and its peak memory."""

import multiprocessing
import os
import re
import resource
import signal
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import grpc

from benchmarks.processes import read_memory_mb

MAX_SECONDS = 2.0
MAX_PEAK_MB = 2000
_TIMEOUT_SECONDS = 20


@dataclass(frozen=True)
class Case:
    """Inputs past one limit.

    Attributes:
        values: The sizes to try: the first is just past the limit, and any other is far past it.
        build_input: Creates the input of one size, in a temporary working directory. It is not timed.
        submit_input: Passes that input to the product. It is timed.
        expected_error: A pattern for "type: message", which tells this limit's error from any other failure.
    """

    name: str
    values: tuple[Any, ...]
    build_input: Callable[[Any], Any]
    submit_input: Callable[[Any], object]
    expected_error: str


def measure_case(case: Case, value: Any, server_pid: int | None = None) -> dict[str, Any]:
    """Return one row of results. `peak_mb` includes building the input, and the pages inherited from this process."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    row = {"case": case.name, "value": value, "error": None, "seconds": _TIMEOUT_SECONDS, "peak_mb": 0}
    message = "The child crashed or timed out."
    if server_pid:
        Path(f"/proc/{server_pid}/clear_refs").write_text("5")  # resets VmHWM to the current RSS
    with receiver, tempfile.TemporaryDirectory() as directory:
        child = context.Process(target=_run_case, args=(case, value, directory, sender))
        child.start()
        sender.close()
        with suppress(EOFError):
            if receiver.poll(_TIMEOUT_SECONDS):
                row["error"], message, row["seconds"], row["peak_mb"] = receiver.recv()
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.join()
    if server_pid:
        row["server_peak_mb"] = round(read_memory_mb(server_pid, "VmHWM"))
    if not row["error"] or not re.search(case.expected_error, f"{row['error']}: {message}", re.DOTALL):
        row["failure"] = f"Expected {case.expected_error!r}, got: {message[-300:]}"
    elif row["seconds"] > MAX_SECONDS or max(row["peak_mb"], row.get("server_peak_mb", 0)) > MAX_PEAK_MB:
        row["failure"] = f"Over {MAX_SECONDS:g} s or {MAX_PEAK_MB} MB."
    return row


def _run_case(case: Case, value: Any, directory: str, sender: Connection) -> None:
    os.setsid()
    os.chdir(directory)
    case_input = case.build_input(value)
    error_type = None
    message = "The input was accepted."
    start_time = time.perf_counter()
    try:
        case.submit_input(case_input)
    except grpc.RpcError as error:
        error_type = error.code().name
        message = error.details()
    except Exception as error:
        error_type = type(error).__name__
        message = str(error)
    seconds = time.perf_counter() - start_time
    subprocess_mb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6
    sender.send(
        (error_type, message, round(seconds, 4), round(max(read_memory_mb(os.getpid(), "VmHWM"), subprocess_mb)))
    )
