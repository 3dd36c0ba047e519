"""Runs the ONNX exporter in a child process.

While it traces, torch's exporter replaces `nn.Module.__call__` and disables oneDNN in the whole process, and it holds
the GIL for seconds. In a running server, that would disturb and delay the calls on other threads.
"""

import logging
import os
import pickle
import subprocess
import sys

import torch
from torch import nn

from salt_common.errors import InputError, ServerError, summarize_error
from salt_common.nn.onnx_export import export_onnx

log = logging.getLogger(__name__)

_CHILD_CODE = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import run_child; run_child()"
_EXPORT_FAILED_STATUS = 3
_TIMEOUT_SECONDS = 500.0  # below a client's response timeout
_MAX_LOGGED_BYTES = 2000


def export_in_subprocess(module: nn.Module, example: torch.Tensor) -> bytes:
    """Return the result of `export_onnx(module, example)`.

    Raises:
        InputError: The exporter failed.
        ServerError: The process could not start, crashed or timed out. Another attempt may succeed.
    """
    command = [sys.executable, "-c", _CHILD_CODE, *map(str, sys.path)]
    try:
        process = subprocess.run(
            command, input=pickle.dumps((module, example)), capture_output=True, timeout=_TIMEOUT_SECONDS, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ServerError(f"The process that exports the head failed with {type(error).__name__}") from error
    if process.returncode == _EXPORT_FAILED_STATUS:
        raise InputError(process.stdout.decode())
    if process.returncode:
        log.error("The head's export failed: %s", process.stderr[-_MAX_LOGGED_BYTES:].decode(errors="replace"))
        raise ServerError(f"The process that exports the head exited with status {process.returncode}")
    return process.stdout


def run_child() -> None:
    """Read the parent's pickled arguments from stdin, and write the ONNX file or the error's summary to stdout."""
    status = 0
    with os.fdopen(os.dup(sys.stdout.fileno()), "wb") as output:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # a library that prints must not corrupt the output
        try:
            output.write(export_onnx(*pickle.load(sys.stdin.buffer)))
        except Exception as error:
            output.write(summarize_error(error).encode())
            status = _EXPORT_FAILED_STATUS
    os._exit(status)  # finalizing torch would take another second
