"""Starts a contender's server, and controls its whole process tree."""

import os
import re
import signal
import subprocess
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.processes import build_module_command
from benchmarks.serving.load import BenchmarkError
from benchmarks.serving.settings import LOOPBACK, PeerConfig


def set_affinity(process: psutil.Process, cores: Collection[int]) -> None:
    """Applies to every thread of `process`."""
    for thread in process.threads():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores)


def _build_command(name: str, config: PeerConfig) -> list[str]:
    if name != "salt":
        return build_module_command(f"benchmarks.serving.{name}_server", config.to_json())
    model, settings = config.model, config.settings
    options = {
        "--model": model.source,
        "--split": model.split,
        "--weights": model.weights,
        "--device": settings.device,
        "--listen": f"{LOOPBACK}:0",
        "--rate": "1e9",
        "--workers": settings.salt_worker_count if settings.salt_worker_count > 1 else None,
    }
    arguments = [f"{option}={value}" for option, value in options.items() if value is not None]
    if model.precision:
        arguments.append(f"--{model.precision}")
    return build_module_command("salt_server", "serve", "--insecure", *arguments, *settings.salt_options)


class ServerProcess:
    """Starts on all cores, without waiting. `close` kills the process and its descendants."""

    def __init__(self, name: str, config: PeerConfig) -> None:
        settings = config.settings
        self.name = name
        self.ports: list[int] = []
        self.is_closed = False
        self._log_path = Path(config.temporary_directory, f"{name}.log")
        # SALT divides its threads among its workers.
        thread_count = len(settings.server_cores) if name == "salt" else settings.peer_thread_count
        environment = {
            "OMP_NUM_THREADS": str(thread_count),
            "OPENBLAS_NUM_THREADS": "1",
            "TMPDIR": config.temporary_directory,  # a killed server does not remove its sockets
        }
        with self._log_path.open("w") as log:
            self._root = subprocess.Popen(
                _build_command(name, config),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=os.environ | environment,
                start_new_session=True,
            )
        self._processes = {psutil.Process(self._root.pid)}

    def allow_model_loading(self) -> None:
        """Ray starts its daemons at once, but creates its replicas only after this call."""
        with suppress(BrokenPipeError):  # wait_until_ready reports the exit
            os.write(self._root.stdin.fileno(), b"\n")

    def wait_until_ready(self, deadline: float) -> None:
        """Sets `ports`. `deadline` is a value of `time.monotonic`."""
        while not (match := re.search(r"ready on (.+)\n", self.read_log())):
            self._find_processes()
            if self._root.poll() is not None:
                raise BenchmarkError(f"{self.name} exited with status {self._root.returncode} during start-up.")
            if time.monotonic() > deadline:
                raise BenchmarkError(f"{self.name} was not ready within --startup-timeout.")
            time.sleep(0.25)
        self.ports = [int(address.rpartition(":")[2]) for address in match[1].split()]

    def read_log(self) -> str:
        return self._log_path.read_text(errors="replace")

    def activate(self, cores: Collection[int]) -> None:
        if self.is_closed:
            raise BenchmarkError(f"Not measured, since {self.name} failed earlier.")
        self._set_affinity(cores)
        self._send_signal(signal.SIGCONT)

    def deactivate(self, idle_cores: Collection[int]) -> None:
        """Keeps an idle server's polling off the measured cores. Ray's health checks would not survive a suspension."""
        self._set_affinity(idle_cores)
        if self.name != "ray":
            self._send_signal(signal.SIGSTOP)

    def get_memory_mb(self) -> float:
        """The resident memory of the process tree."""
        return sum(process.memory_info().rss for process in self._find_processes()) / 1e6

    def get_process_count(self) -> int:
        return len(self._find_processes())

    def get_cpu_seconds(self) -> float:
        """User and system time of the process tree, with that of children that have exited."""
        seconds = 0.0
        for process in self._processes:
            with suppress(psutil.NoSuchProcess):
                seconds += sum(process.cpu_times()[:4])
        return seconds

    def close(self) -> None:
        if self.is_closed:
            return
        self._send_signal(signal.SIGSTOP)  # or Ray would replace the workers that are killed first
        self._send_signal(signal.SIGKILL)
        with suppress(ProcessLookupError):
            os.killpg(self._root.pid, signal.SIGKILL)
        self._root.stdin.close()
        self._root.wait()
        self.is_closed = True

    def _find_processes(self) -> set[psutil.Process]:
        """Keeps descendants whose parent has exited, since Ray's workers leave the process group."""
        self._processes = {process for process in self._processes if process.is_running()}
        if self._root.poll() is None:
            with suppress(psutil.NoSuchProcess):
                self._processes.update(psutil.Process(self._root.pid).children(recursive=True))
        return self._processes

    def _set_affinity(self, cores: Collection[int]) -> None:
        for process in self._find_processes():
            with suppress(psutil.NoSuchProcess):
                set_affinity(process, cores)

    def _send_signal(self, signal_number: int) -> None:
        for process in self._find_processes():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal_number)
