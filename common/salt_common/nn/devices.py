"""Selects torch's device, precision, memory format and thread count."""

import ctypes
import functools
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from salt_common.errors import InputError, summarize_error
from salt_common.utils.device_names import parse_device_name

# Parameters of glibc's mallopt().
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3


def select_device(name: str | None = None) -> torch.device:
    """Return the device called `name`. The default is CUDA if it is available, and otherwise the CPU.

    Raises:
        InputError: `name` is not a device name, or a tensor cannot be allocated on that device.
    """
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    parse_device_name(name)  # refuses the names that an ONNX session would refuse later
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:  # a build without CUDA asserts
        raise InputError(f"Cannot use the device {name!r}: {summarize_error(error)}.\nTry --device cpu.") from error
    return device


@functools.cache
def select_compute_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if `device` has instructions for it, and otherwise float32, which is faster than emulation."""
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        cpu_info = Path("/proc/cpuinfo")
        has_bfloat16 = device.type == "cpu" and cpu_info.exists() and "avx512_bf16" in cpu_info.read_text()
    return torch.bfloat16 if has_bfloat16 else torch.float32


def select_memory_format(dimension_count: int) -> torch.memory_format:
    """Return channels-last for a tensor of four dimensions, and the contiguous format for any other."""
    return torch.channels_last if dimension_count == 4 else torch.contiguous_format


def configure_malloc() -> None:
    """Make glibc keep large freed blocks, since page faults otherwise take a tenth of a training step's time."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TRIM_THRESHOLD, 128 << 20)
    libc.mallopt(_M_TOP_PAD, 64 << 20)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)


@contextmanager
def limit_torch_threads(worker_count: int) -> Iterator[None]:
    """Divide torch's threads among `worker_count` concurrent workers for the duration of the block.

    Idle OpenMP threads spin, which takes CPU time from the other workers.
    """
    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(max(1, previous_thread_count // worker_count))
    try:
        yield
    finally:
        torch.set_num_threads(previous_thread_count)
