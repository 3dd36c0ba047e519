"""Waits for a shutdown signal."""

import select
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO


@contextmanager
def shutdown_signal_waiter(*files: IO | int) -> Iterator[Callable[[], None]]:
    """Yield a function that blocks until SIGTERM, SIGINT or the end of one of `files`. Call it on the main thread.

    It uses a wakeup descriptor, because the kernel may deliver a signal to any thread, and a main thread that is
    blocked on a lock would then not wake up.
    """
    reader, writer = socket.socketpair()

    def wait_for_shutdown() -> None:
        while True:
            readable, _, _ = select.select([reader, *files], [], [])
            # SIGINT raises KeyboardInterrupt by itself, and all other signals are ignored.
            if readable != [reader] or signal.SIGTERM in reader.recv(64):
                return

    with reader, writer:
        writer.setblocking(False)
        previous_descriptor = signal.set_wakeup_fd(writer.fileno())
        signal.signal(signal.SIGTERM, lambda *_: None)  # never restored: a second SIGTERM must not abort the drain
        try:
            yield wait_for_shutdown
        finally:
            signal.set_wakeup_fd(previous_descriptor)
