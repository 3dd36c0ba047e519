"""Runs cells in parallel. Each worker has cores and servers of its own, so that none disturbs another's timing."""

import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from experiments.cells import Cell, Profile

if TYPE_CHECKING:
    from experiments.results import Source

_SERVERS = ExitStack()  # a worker's, which end with it


def run_cells(
    cells: Sequence[Cell], profile: Profile, sources: Mapping[str, "Source"]
) -> Iterator[tuple[Cell, dict[str, Any]]]:
    """Yield each cell with its result, in order of completion."""
    os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")  # of the locks of workers that were stopped
    context = multiprocessing.get_context("spawn")
    cores = sorted(os.sched_getaffinity(0))
    jobs = min(profile.jobs, len(cores))
    core_sets = context.SimpleQueue()
    for job in range(jobs):
        core_sets.put(cores[job::jobs])
    with ProcessPoolExecutor(jobs, context, _initialize_worker, (core_sets,)) as pool:
        try:
            cell_by_future = {pool.submit(_run_cell, cell, profile, sources[cell.data]): cell for cell in cells}
            for future in as_completed(cell_by_future):
                yield cell_by_future[future], future.result()
        except BaseException:
            for worker in context.active_children():
                worker.terminate()
            raise


def _initialize_worker(core_sets: multiprocessing.SimpleQueue) -> None:
    """Pin the worker to its cores before torch and NumPy are imported, since they count the cores at import."""
    os.sched_setaffinity(0, core_sets.get())
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its workers
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    multiprocessing.parent_process().join()
    os._exit(1)


def _run_cell(cell: Cell, profile: Profile, source: "Source") -> dict[str, Any]:
    from experiments.measuring import measure

    return measure(cell, profile, source, _start_server(source.model, cell.split))


@functools.cache
def _start_server(model: str | None, split: str) -> str:
    from salt_client.demo import start_child_server

    return _SERVERS.enter_context(start_child_server("--split", split, *(("--model", model) if model else ())))
