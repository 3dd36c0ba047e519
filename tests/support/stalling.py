"""Overloads a test server: calls that never finish their upload, and a low limit on open files."""

import resource
import socket
import threading
from contextlib import contextmanager, suppress

from tests.support.forking import run_main
from tests.support.replicas import FaultInjectingProxy

FORWARD_METHOD = "/salt.v1.Tail/Forward"


def create_metadata(credentials):
    """Return the gRPC metadata that carries the token of `credentials`."""
    return [("authorization", f"Bearer {credentials.token}")]


@contextmanager
def open_stalled_calls(channel, call_count, metadata=(), method=FORWARD_METHOD):
    """Yield the futures of calls that send their headers and no message."""
    released = threading.Event()
    calls = [
        channel.stream_unary(method).future(iter(released.wait, True), metadata=metadata) for _ in range(call_count)
    ]
    try:
        yield calls
    finally:
        for call in calls:
            call.cancel()
        released.set()


def run_with_file_limit(file_limits, output_paths, *arguments):
    """Call `run_main` under a soft and a hard limit on open files, with stdout and stderr in `output_paths`."""
    resource.setrlimit(resource.RLIMIT_NOFILE, file_limits)
    run_main(*arguments, pipes={descriptor: path.open("w") for descriptor, path in enumerate(output_paths, start=1)})


class TruncatingProxy(FaultInjectingProxy):
    """Forwards the first `max_bytes` of each direction of each connection, and discards the rest."""

    def __init__(self, target, max_bytes):
        self._max_bytes = max_bytes
        super().__init__(target)

    def _forward_bytes(self, source, destination):
        remaining_bytes = self._max_bytes
        with suppress(OSError):
            while data := source.recv(1 << 16):
                destination.sendall(data[:remaining_bytes])
                remaining_bytes = max(remaining_bytes - len(data), 0)
        with suppress(OSError):
            destination.shutdown(socket.SHUT_RDWR)
