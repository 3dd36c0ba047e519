"""Generates closed-loop load from one process for each core, and measures one window of it."""

import asyncio
import gc
import multiprocessing
import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import psutil
import uvloop

from benchmarks.serving.clients import Client
from benchmarks.serving.settings import LOOPBACK, RunSettings

_CONTEXT = multiprocessing.get_context("forkserver")  # neither CUDA nor OpenMP survives a fork of the main process
_CONTEXT.set_forkserver_preload([__name__])
_WARM_UP_FRACTION = 0.2


class BenchmarkError(Exception):
    """A contender failed, timed out or gave wrong results."""


@dataclass(frozen=True)
class Target:
    """Connections are distributed evenly over `ports`, and each cycles through `bodies`."""

    client_type: type[Client]
    ports: Sequence[int]
    path: str
    bodies: Sequence[bytes]
    samples_per_call: int = 1


def measure_load(
    target: Target,
    device_count: int,
    seconds: float,
    settings: RunSettings,
    get_server_cpu_seconds: Callable[[], float],
) -> tuple[dict[str, float], list[tuple[int, bytes]]]:
    """Warms up until every device has had a response, and then measures for `seconds`.

    Returns:
        The statistics, and each generator's last response to each body, with the index of that body.

    Raises:
        BenchmarkError: If a call fails, or a phase exceeds `settings.timeout_seconds`.
    """
    cores = settings.load_cores[:device_count]
    with ExitStack() as stack:
        pipes, generators = [], []
        for index, core in enumerate(cores):
            pipe, child_pipe = _CONTEXT.Pipe()
            arguments = (child_pipe, target, range(index, device_count, len(cores)), core)
            process = _CONTEXT.Process(target=_run_generator, args=arguments, daemon=True)
            process.start()
            child_pipe.close()
            stack.callback(process.join)
            stack.callback(process.kill)
            pipes.append(stack.enter_context(pipe))
            generators.append(psutil.Process(process.pid))

        def get_counters() -> np.ndarray:
            load_seconds = [sum(generator.cpu_times()[:2]) for generator in generators]
            return np.array([get_server_cpu_seconds(), *load_seconds])

        for pipe in pipes:
            _receive_message(pipe, settings.timeout_seconds)
        time.sleep(_WARM_UP_FRACTION * seconds)
        start = time.monotonic()
        initial_counters = get_counters()
        time.sleep(seconds)
        end = time.monotonic()
        server_seconds, *load_seconds = get_counters() - initial_counters
        for pipe in pipes:
            pipe.send("stop")
        results = [_receive_message(pipe, settings.timeout_seconds) for pipe in pipes]

    sent, received = np.concatenate([intervals for intervals, _ in results]).T
    overlap = np.minimum(received, end) - np.maximum(sent, start)
    latencies = (received - sent)[overlap > 0]
    # A call counts by the fraction of it inside the window, or whole batches would quantize the rate.
    call_count = float((overlap[overlap > 0] / latencies).sum())
    sample_count = call_count * target.samples_per_call
    statistics = {
        "devices": device_count,
        "calls": round(call_count),
        "samples_per_second": sample_count / (end - start),
        "p50_ms": 1e3 * float(np.percentile(latencies, 50)),
        "p99_ms": 1e3 * float(np.percentile(latencies, 99)),
        "server_cpu_ms_per_sample": 1e3 * server_seconds / sample_count,
        "server_cores_used": server_seconds / (end - start),
        "load_cpu_us_per_call": 1e6 * sum(load_seconds) / call_count,
        "load_max_core_utilization": max(load_seconds) / (end - start),
    }
    return statistics, [response for _, responses in results for response in responses.items()]


def _receive_message(pipe: Connection, timeout_seconds: float) -> Any:
    if not pipe.poll(timeout_seconds):
        raise BenchmarkError(f"A call had no response within timeout_seconds={timeout_seconds:g}.")
    message = pipe.recv()
    if isinstance(message, BenchmarkError):
        raise message
    return message


def _run_generator(pipe: Connection, target: Target, device_indices: range, core: int) -> None:
    os.sched_setaffinity(0, {core})
    gc.disable()  # a collection would count as the server's latency
    uvloop.run(_generate_load(pipe, target, device_indices))


async def _generate_load(pipe: Connection, target: Target, device_indices: range) -> None:
    """Sends one message once every device has had a response, and the results once told to stop."""
    loop = asyncio.get_running_loop()
    requests = [target.client_type.encode_request(target.path, body) for body in target.bodies]
    timestamps: list[float] = []
    responses: dict[int, bytes] = {}
    cold_devices, active_devices = set(device_indices), set(device_indices)
    stop, finished = asyncio.Event(), asyncio.Event()
    errors: list[str] = []

    def handle_error(message: str) -> None:
        errors.append(message)
        finished.set()

    async def connect_device(device_index: int) -> Callable[[], None]:
        body_index = device_index
        sent = 0.0

        def send_next_request() -> None:
            nonlocal body_index, sent
            body_index = (body_index + 1) % len(requests)
            sent = time.monotonic()
            client.send_request(requests[body_index])

        def handle_response(body: bytes) -> None:
            timestamps.extend((sent, time.monotonic()))
            responses[body_index] = body
            if device_index in cold_devices:
                cold_devices.remove(device_index)
                if not cold_devices:
                    pipe.send("warm")
            if not stop.is_set():
                send_next_request()
                return
            active_devices.remove(device_index)
            if not active_devices:
                finished.set()

        def handle_device_error(message: str) -> None:
            if device_index in active_devices:  # a server may close an idle connection
                handle_error(message)

        client = target.client_type(target.path, handle_response, handle_device_error)
        await loop.create_connection(lambda: client, LOOPBACK, target.ports[device_index % len(target.ports)])
        return send_next_request

    def handle_stop() -> None:
        loop.remove_reader(pipe.fileno())
        stop.set()

    loop.add_reader(pipe.fileno(), handle_stop)
    os.set_blocking(pipe.fileno(), True)  # add_reader cleared it, and the results exceed the pipe's buffer
    try:
        for send_request in [await connect_device(index) for index in device_indices]:
            send_request()
    except OSError as error:
        handle_error(f"Cannot connect to ports {target.ports}: {error}")
    await finished.wait()
    pipe.send(BenchmarkError(errors[0]) if errors else (np.reshape(timestamps, (-1, 2)), responses))
    await stop.wait()  # after an error, the main process still reads this process's CPU time
