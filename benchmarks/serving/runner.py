"""Benchmarks one model. The contenders take turns, one measurement each, so that a drift in speed affects all."""

import os
import sys
import tempfile
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from importlib.metadata import version
from typing import Any

import psutil
import torch

from benchmarks.serving.backend import load_benchmark_model
from benchmarks.serving.contenders import CONTENDERS, Contender
from benchmarks.serving.limit import measure_limit
from benchmarks.serving.servers import ServerProcess, set_affinity
from benchmarks.serving.settings import ModelOptions, PeerConfig, RunSettings
from benchmarks.serving.workload import Workload


def benchmark_model(
    options: ModelOptions,
    settings: RunSettings,
    parts: Sequence[str],
    startup_timeout: float,
    results: dict[str, Any],
    save_results: Callable[[], None],
) -> None:
    """Fills `results` for `parts` (names of contenders, and "limit"), and calls `save_results` after each measurement.

    A part that fails gets the key `error`, and the other parts still run.
    """
    start = time.monotonic()
    contenders = results["contenders"]
    contenders.update({name: {"predictions": []} for name in CONTENDERS if name in parts})

    def log_progress(message: str) -> None:
        print(f"[{time.monotonic() - start:5.1f} s] {message}", file=sys.stderr, flush=True)

    @contextmanager
    def record_errors(entries: Sequence[dict[str, Any]], server: ServerProcess | None = None) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log_progress(traceback.format_exc(-3) + (server.read_log()[-2000:] if server else ""))
            for entry in entries:
                entry["error"] = f"{type(error).__name__}: {error}"[:500]
            if server:  # calls of the failed measurement may still be queued in it
                server.close()
        save_results()

    with record_errors([results]), ExitStack() as stack:
        config = PeerConfig(options, settings, stack.enter_context(tempfile.TemporaryDirectory()))
        servers: dict[ServerProcess, list[str]] = {}

        def start_server(server_name: str) -> None:
            if names := [name for name in contenders if CONTENDERS[name][0] == server_name]:
                servers[stack.enter_context(closing(ServerProcess(server_name, config)))] = names

        # Ray is first: its daemons start slowly and time out on busy cores.
        start_server("ray")
        model, served_model = load_benchmark_model(options, settings.device)  # exports the head for all servers
        tail = served_model.tail
        log_progress(f"loaded {options.source}")
        for server in servers:
            server.allow_model_loading()
        start_server("litserve")
        start_server("salt")
        deadline = time.monotonic() + startup_timeout
        workload = Workload(model, served_model, config)
        results["split"] = served_model.description.split
        results["dtype"] = str(torch.int8 if tail.int8_executor else tail.fast_executor.dtype)
        results["request_bytes"] = {kind: sum(map(len, x)) // len(x) for kind, x in workload.bodies.items()}

        for server, names in servers.items():
            with record_errors([contenders[name] for name in names], server):
                server.wait_until_ready(deadline)
                log_progress(f"{server.name} is ready")
                if server.name != "salt":
                    results.setdefault("versions", {})[server.name] = version(server.name)
        for server in servers:
            server.deactivate(settings.load_cores)

        stack.callback(set_affinity, psutil.Process(), os.sched_getaffinity(0))
        torch.set_num_threads(len(settings.server_cores))
        turns: deque[tuple[dict[str, Any], ServerProcess | None, Iterator[dict[str, Any]]]] = deque()
        for server, names in servers.items():
            for name in names:
                if name.endswith("-float") and not tail.int8_executor:
                    del contenders[name]
                else:
                    contender = Contender(server, CONTENDERS[name][1], workload, settings)
                    turns.append((contenders[name], server, contender.run_measurements()))
        if "limit" in parts:
            turns.append((results["limit"], None, measure_limit(tail, workload.features, settings)))
        while turns:
            entry, server, measurements = turn = turns.popleft()
            set_affinity(psutil.Process(), settings.load_cores if server else settings.server_cores)
            with record_errors([entry], server):
                if server:
                    server.activate(settings.server_cores)
                if (progress := next(measurements, None)) is not None:
                    entry.update(progress)
                    turns.append(turn)
                if server:
                    server.deactivate(settings.load_cores)
        log_progress("measured all parts")
