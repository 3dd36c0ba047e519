"""Patches that let hivemind 1.1.12 run on current Python, torch and NumPy. None changes what it computes or sends."""

import multiprocessing
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch


def patch_hivemind() -> None:
    """Import hivemind with the patches applied. Call this before any other import of it."""
    # hivemind's process objects cannot be pickled, which Python 3.14's default, forkserver, requires.
    multiprocessing.set_start_method("fork", force=True)
    if not hasattr(torch.jit, "script"):
        torch.jit.script = lambda function: function  # decorates two functions that the benchmark never calls

    from hivemind.compression import quantization

    quantization.np = SimpleNamespace(**vars(np) | {"frombuffer": _read_buffer})


def _read_buffer(buffer: bytes, **options: Any) -> np.ndarray:
    """Like `np.frombuffer`, but return an int64 length field as a scalar.

    The 8-bit decoders pass it to `int()`, which NumPy no longer allows for an array of shape (1,).
    """
    array = np.frombuffer(buffer, **options)
    return array[0] if array.shape == (1,) and array.dtype == np.int64 else array
