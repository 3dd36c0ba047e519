"""The tail alone in one process, with its inputs resident on the device."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.serving.settings import DEVICE_COUNTS, RunSettings, select_median
from salt_server.runtime.executor import Executor
from salt_server.runtime.tail import FrozenTail

_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_MAX_CALL_SECONDS = 0.5  # a larger batch has no overhead left to amortize


def measure_limit(tail: FrozenTail, features: NDArray, settings: RunSettings) -> Iterator[dict[str, Any]]:
    """Yields the results so far, in step with a contender: the forward pass, and then forward plus backward."""
    results: dict[str, Any] = {}
    parts = (
        ("predictions", tail.int8_executor or tail.fast_executor, len(DEVICE_COUNTS) * settings.round_count),
        ("gradients", tail.fast_executor, settings.round_count),
    )
    for key, executor, measurement_count in parts:
        measure_rate = partial(_measure_sample_rate, executor, features, backward=key == "gradients")
        rates: dict[int, float] = {}
        for batch_size in _BATCH_SIZES:
            rates[batch_size] = measure_rate(batch_size, settings.seconds / 8)
            if batch_size / rates[batch_size] > _MAX_CALL_SECONDS:
                break
        best_size = max(rates, key=rates.__getitem__)
        if key == "predictions":
            yield results
        measurements = []
        for _ in range(measurement_count):
            measurements.append({"samples_per_second": measure_rate(best_size, settings.seconds / 2)})
            results[key] = select_median(measurements) | {"batch_size": best_size, "sweep": rates}
            yield results


def _measure_sample_rate(
    executor: Executor, features: NDArray, batch_size: int, seconds: float, *, backward: bool
) -> float:
    inputs = executor.to_input(torch.from_numpy(features[np.arange(batch_size) % len(features)]))
    return batch_size * _measure_call_rate(_create_pass(executor.network, inputs, backward), seconds)


def _create_pass(network: torch.nn.Module, inputs: torch.Tensor, backward: bool) -> Callable[[], object]:
    if not backward:
        return torch.no_grad()(lambda: network(inputs))
    with torch.no_grad():
        class_count = network(inputs[:1].clone()).shape[1]
    values = np.random.default_rng(0).standard_normal((len(inputs), class_count), np.float32)
    logits_gradient = torch.from_numpy(values).to(inputs.device, inputs.dtype)

    def run_backward() -> object:
        leaf = inputs.detach().requires_grad_()
        return torch.autograd.grad(network(leaf.clone()), leaf, logits_gradient)  # the network may work in place

    return run_backward


def _measure_call_rate(function: Callable[[], object], seconds: float) -> float:
    for _ in range(2):  # creates the kernels
        function()
    call_count = 0
    start = time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        function()
        call_count += 1
    return call_count / elapsed
