"""Submits input past each limit, and fails unless all of it is refused within 2 s and 2 GB. See docs/limits.md."""

import socket
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer
from PIL import Image

from benchmarks.limits.calls import RATE, create_call_cases
from benchmarks.limits.files import DATA_CASES, STORED_FILE_CASES
from benchmarks.limits.graphs import GRAPH_CASES
from benchmarks.limits.measurement import Case, measure_case
from benchmarks.limits.settings import SETTING_CASES, create_command_cases
from benchmarks.processes import build_module_command, record_result, start_server_process


def main(
    out: Path = Path("benchmarks/results/limits.json"),
    only: Annotated[str, typer.Option(help="Run only the cases whose name contains this text.")] = "",
) -> None:
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)
    rows = []

    def measure_group(group: str, cases: list[Case], server_pid: int | None = None) -> None:
        selected = [case for case in cases if only in case.name]
        group_rows = [measure_case(case, value, server_pid) for case in selected for value in case.values]
        if not only:
            record_result(out, group, group_rows)
        rows.extend(group_rows)

    measure_group("data", DATA_CASES)
    measure_group("settings", SETTING_CASES)
    measure_group("stored_files", STORED_FILE_CASES)
    measure_group("onnx", GRAPH_CASES)
    with socket.socket() as reserved:  # bound but not listening, so a command that connects first gets another error
        reserved.bind(("127.0.0.1", 0))
        unused_address = f"127.0.0.1:{reserved.getsockname()[1]}"
        measure_group("commands", create_command_cases(unused_address))
    options = ["--listen", "127.0.0.1:0", "--health", unused_address, "--rate", RATE, "--datagram"]
    with start_server_process(build_module_command("salt_server", "serve", *options)) as (server_pid, address):
        measure_group("calls", create_call_cases(address, health_address=unused_address), server_pid)

    failed_rows = [row for row in rows if "failure" in row]
    for field in ("seconds", "peak_mb", "server_peak_mb"):
        print(f"Highest {field}:", max((row for row in rows if field in row), key=lambda row: row[field], default=None))
    for row in failed_rows:
        print("Failed:", row)
    print(f"{len(rows) - len(failed_rows)} of {len(rows)} inputs were refused within the bounds.")
    sys.exit(1 if failed_rows or not rows else 0)


if __name__ == "__main__":
    typer.run(main)
