"""python -m benchmarks.serving. Needs litserve, ray[serve], opencv-python-headless and psutil."""

import json
import shlex
import signal
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks.processes import describe_hardware
from benchmarks.serving.contenders import CONTENDERS
from benchmarks.serving.report import format_table, summarize_results
from benchmarks.serving.runner import benchmark_model
from benchmarks.serving.settings import MODEL_SYNTAX, ModelOptions, RunSettings, divide_cores
from salt_common.utils.files import write_file_atomically

_PARTS = (*CONTENDERS, "limit")


def _select_parts(prefixes: list[str]) -> list[str]:
    if unknown := [prefix for prefix in prefixes if not any(part.startswith(prefix) for part in _PARTS)]:
        raise typer.BadParameter(f"--only must be a prefix of one of {', '.join(_PARTS)}, got {unknown[0]!r}.")
    return [part for part in _PARTS if part.startswith(tuple(prefixes))]


def main(
    model: Annotated[list[str], typer.Option(help=f"{MODEL_SYNTAX}. Repeatable.")],
    workers: Annotated[int, typer.Option(min=1, max=64, help="Processes that hold the model, in each server.")] = 1,
    peer_workers: Annotated[int | None, typer.Option(min=1, max=64, help="Overrides --workers for the peers.")] = None,
    api_servers: Annotated[int | None, typer.Option(min=1, help="LitServe's. Default: one for each worker.")] = None,
    load_cores: Annotated[int | None, typer.Option(min=1, help="Default: a quarter of the cores.")] = None,
    salt_options: Annotated[str, typer.Option(help="Further options of salt-server serve.")] = "",
    gradient_batch: Annotated[int, typer.Option(min=1, help="Samples in each gradient request.")] = 64,
    gradient_devices: Annotated[int | None, typer.Option(min=1, help="Default: four for each worker.")] = None,
    seconds: Annotated[float, typer.Option(min=0.1, help="The duration of each measurement.")] = 2.0,
    rounds: Annotated[int, typer.Option(min=1, help="Repetitions of each measurement. The median counts.")] = 3,
    tune: Annotated[bool, typer.Option("--tune", help="Sweep the peers' batch size and batch timeout.")] = False,
    only: Annotated[list[str] | None, typer.Option(help=f"A prefix of {', '.join(_PARTS)}. Repeatable.")] = None,
    timeout: Annotated[float, typer.Option(min=0.1, help="Seconds to wait for a response.")] = 60.0,
    startup_timeout: Annotated[float, typer.Option(min=0.1, help="Seconds to wait for the servers.")] = 300.0,
    out: Path = Path("benchmarks/results/serving.json"),
) -> None:
    """Compare SALT with LitServe, Ray Serve and the tail alone. Exits with status 1 if any part failed."""
    models = [ModelOptions.parse(text) for text in model]
    parts = _select_parts(only or [""])
    settings = RunSettings(
        *divide_cores(load_cores),
        salt_worker_count=workers,
        salt_options=tuple(shlex.split(salt_options)),
        peer_worker_count=peer_workers or workers,
        api_server_count=api_servers or peer_workers or workers,
        gradient_batch_size=gradient_batch,
        gradient_device_count=gradient_devices or 4 * max(workers, peer_workers or 1),
        seconds=seconds,
        round_count=rounds,
        tune=tune,
        timeout_seconds=timeout,
    )
    for signal_number in (signal.SIGTERM, signal.SIGHUP):  # unwinds the stack, which kills the servers
        signal.signal(signal_number, lambda number, _: sys.exit(128 + number))
    by_model: dict[str, dict[str, Any]] = {}
    document = {"hardware": describe_hardware(), "settings": asdict(settings), "models": by_model}
    out.parent.mkdir(parents=True, exist_ok=True)

    def save_results() -> None:
        for results in by_model.values():
            results.update(summarize_results(results))
        write_file_atomically(out, (json.dumps(document, indent=1) + "\n").encode())

    try:
        for options in models:
            name = " ".join(filter(None, (Path(options.source).name, options.split, options.precision)))
            by_model[name] = {"contenders": {}, "limit": {}}
            benchmark_model(options, settings, parts, startup_timeout, by_model[name], save_results)
    finally:
        save_results()
        print("\n\n".join(format_table(name, results) for name, results in by_model.items()), flush=True)
    entries = [x for results in by_model.values() for x in (results, results["limit"], *results["contenders"].values())]
    if any("error" in entry for entry in entries):
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
