"""A gRPC port whose certificate can be replaced while it serves."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

import grpc

from salt_common.errors import InputError
from salt_common.protocol.address import Address
from salt_server.auth.certificates import KeyPair

log = logging.getLogger(__name__)

_CERTIFICATE_CHECK_SECONDS = 0.1
_RENEWAL_DRAIN_SECONDS = 3600.0


class Listener:
    """Runs gRPC servers on one port. Use it on the event loop.

    gRPC's built-in certificate reload frees a TLS context that concurrent handshakes may use (grpc#36693). So each
    certificate gets a separate gRPC server on the same port, and the previous one drains.

    Args:
        handlers: The handlers of the services.
        options: gRPC's channel arguments.
        get_key_pair: Returns the current certificate and key. If None, the port serves plaintext.
        reuse_port: Whether other processes listen on the same port.
    """

    def __init__(
        self,
        handlers: Sequence[grpc.GenericRpcHandler],
        options: Sequence[tuple[str, int]],
        get_key_pair: Callable[[], KeyPair] | None = None,
        reuse_port: bool = False,
    ) -> None:
        self._handlers = handlers
        # gRPC's default lets a second server silently bind the same port.
        self._options = [*options, ("grpc.so_reuseport", int(reuse_port or get_key_pair is not None))]
        self._get_key_pair = get_key_pair
        self._servers: list[grpc.aio.Server] = []  # the last one accepts connections
        self._drain_tasks: set[asyncio.Task] = set()
        self._stopping = asyncio.Event()

    async def start(self, address: Address) -> Address:
        """Listen on `address`, and return it with the bound port. Raise InputError if it cannot be bound."""
        if self._get_key_pair is None:
            return await self._start_server(address, None)
        key_pair = self._get_key_pair()
        address = await self._start_server(address, key_pair)
        self._renewal_task = asyncio.create_task(self._watch_renewals(address, key_pair, self._get_key_pair))
        return address

    async def stop(self, drain_seconds: float) -> None:
        """Stop accepting calls, and cancel those that are still open after `drain_seconds`."""
        self._stopping.set()
        if self._get_key_pair is not None:
            await self._renewal_task
        await asyncio.gather(*(server.stop(drain_seconds) for server in self._servers), *self._drain_tasks)

    async def _start_server(self, address: Address, key_pair: KeyPair | None) -> Address:
        server = grpc.aio.server(handlers=self._handlers, options=self._options)
        try:
            if key_pair is None:
                port = server.add_insecure_port(str(address))
            else:
                credentials = grpc.ssl_server_credentials([(key_pair.key_pem, key_pair.chain_pem)])
                port = server.add_secure_port(str(address), credentials)
        except RuntimeError as error:
            raise InputError(f"Cannot listen on {address}. Choose another port.") from error
        await server.start()
        self._servers.append(server)
        return replace(address, port=port)

    async def _watch_renewals(self, address: Address, key_pair: KeyPair, get_key_pair: Callable[[], KeyPair]) -> None:
        while not self._stopping.is_set():
            current_key_pair = get_key_pair()
            if current_key_pair != key_pair:
                key_pair = current_key_pair
                try:
                    await self._start_server(address, key_pair)
                except InputError:
                    log.warning("Cannot listen on %s with the renewed certificate. Restart the server.", address)
                else:
                    task = asyncio.create_task(self._drain_server(self._servers[-2]))
                    self._drain_tasks.add(task)
                    task.add_done_callback(self._drain_tasks.discard)
                    log.info("Serving the renewed certificate.")
            await asyncio.sleep(_CERTIFICATE_CHECK_SECONDS)

    async def _drain_server(self, server: grpc.aio.Server) -> None:
        await server.stop(_RENEWAL_DRAIN_SECONDS)
        self._servers.remove(server)
