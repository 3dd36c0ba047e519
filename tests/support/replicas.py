"""Real `salt-server serve` processes that are forked for a fast start, and a TCP proxy that injects faults."""

import os
import socket
import threading
import time
from contextlib import suppress

from salt_common.protocol.address import Address
from tests.support.forking import FORK_CONTEXT, run_main

_START_TIMEOUT_SECONDS = 60


class Replica:
    """A server process at a fixed `address`, which a test can stop and restart. `arguments` are options of `serve`."""

    def __init__(self, address, *arguments):
        self.address = address
        self._arguments = arguments
        self.start()

    def start(self, *replacement_arguments):
        """Start a new process, with `replacement_arguments` instead of the original ones if there are any."""
        arguments = ["serve", "--listen", self.address, *(replacement_arguments or self._arguments)]
        self.process = FORK_CONTEXT.Process(target=run_main, args=("salt-server", arguments, dict(os.environ)))
        self.process.start()

    def wait_until_ready(self):
        """Block until the process accepts connections."""
        address = Address.parse(self.address)
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            with suppress(OSError), socket.create_connection((address.host, address.port)):
                return
            assert self.process.is_alive()
            time.sleep(0.05)
        raise TimeoutError(f"The server did not listen on {address} within {_START_TIMEOUT_SECONDS} s.")

    def kill(self):
        """Send SIGKILL, and wait for the process to exit."""
        self.process.kill()
        self.process.join()

    def drain(self):
        """Send SIGTERM, and assert that the process exits with status 0."""
        self.process.terminate()
        self.process.join(60)
        assert self.process.exitcode == 0

    def __enter__(self):
        self.wait_until_ready()
        return self

    def __exit__(self, *_):
        self.kill()


class FaultInjectingProxy:
    """Forwards TCP from `address` to `target`, and discards all bytes while `drops_all_bytes` is set."""

    def __init__(self, target):
        self.drops_all_bytes = False
        self._target = Address.parse(target)
        self._sockets = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def reset_connections(self):
        """Shut down all open connections."""
        while self._sockets:
            with suppress(OSError):
                self._sockets.pop().shutdown(socket.SHUT_RDWR)

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client_socket, _ = self._listener.accept()
                try:
                    server_socket = socket.create_connection((self._target.host, self._target.port))
                except OSError:
                    client_socket.close()
                    continue
                self._sockets += [client_socket, server_socket]
                for source, destination in ((client_socket, server_socket), (server_socket, client_socket)):
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._forward_bytes, args=(source, destination), daemon=True).start()

    def _forward_bytes(self, source, destination):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if not self.drops_all_bytes:
                    destination.sendall(data)
        with suppress(OSError):
            destination.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.reset_connections()
