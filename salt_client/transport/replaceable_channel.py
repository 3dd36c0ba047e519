"""A gRPC channel that can be replaced while calls are open on it."""

import threading
from collections.abc import Callable

import grpc

from salt_common.protocol.generated import tail_pb2_grpc as rpc


class ReplaceableChannel:
    """Holds the current channel and its `stub`. Copies of a `GrpcTransport` share one instance.

    Args:
        open_channel: Creates each channel.
    """

    def __init__(self, open_channel: Callable[[], grpc.Channel]) -> None:
        self.is_closed = False
        self._open_channel = open_channel
        self._lock = threading.Lock()
        self._channel = open_channel()
        self.stub = rpc.TailStub(self._channel)

    def replace(self) -> None:
        """Cancel the open calls, so that the next call makes a new connection."""
        with self._lock:
            if not self.is_closed:
                previous_channel = self._channel
                self._channel = self._open_channel()
                self.stub = rpc.TailStub(self._channel)
                previous_channel.close()

    def close(self) -> None:
        """Cancel the open calls, and disable `replace`."""
        with self._lock:
            self.is_closed = True
            self._channel.close()
