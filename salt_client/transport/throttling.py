"""Emulates a slow link, for users who cannot shape a real one, with a TCP proxy that limits its rate."""

import asyncio
import contextlib
import threading
import time

from salt_common.channel.bandwidth_model import compute_transfer_seconds
from salt_common.protocol.address import Address
from salt_common.utils.validation import check_range

_CHUNK_SECONDS = 0.002
_MIN_CHUNK_BYTES = 64
_MAX_BURST_CHUNKS = 8


class ThrottlingProxy:
    """Listens on loopback at `address`, and forwards to `target` at `rate_mbps` in each direction."""

    def __init__(self, target: Address, rate_mbps: float) -> None:
        check_range("pace", rate_mbps, 0.01, 100_000)
        self._target = target
        self._rate_mbps = rate_mbps
        self._ready = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve_until_closed()), daemon=True)
        self._thread.start()
        self._ready.wait()

    def close(self) -> None:
        """Stop the proxy and its connections."""
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    async def _serve_until_closed(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._closing = asyncio.Event()
        server = await asyncio.start_server(self._handle_connection, "127.0.0.1", 0)
        self.address = Address(*server.sockets[0].getsockname())
        self._ready.set()
        await self._closing.wait()
        server.close()

    async def _handle_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(writer):
            target_reader, target_writer = await asyncio.open_connection(self._target.host, self._target.port)
            upload = self._copy_stream(reader, target_writer)
            download = self._copy_stream(target_reader, writer)
            await asyncio.gather(upload, download, return_exceptions=True)

    async def _copy_stream(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        chunk_bytes = max(int(_CHUNK_SECONDS / compute_transfer_seconds(1, self._rate_mbps)), _MIN_CHUNK_BYTES)
        delivery_time = 0.0
        with contextlib.closing(writer):
            while True:
                read_start_time = time.monotonic()
                chunk = await reader.read(chunk_bytes)
                if not chunk:
                    return
                # Sleeps overshoot, and a busy link compensates with a burst. An idle link accumulates no credit.
                now = time.monotonic()
                was_idle = now - read_start_time > _CHUNK_SECONDS / 10
                earliest_time = now if was_idle else now - _MAX_BURST_CHUNKS * _CHUNK_SECONDS
                transfer_seconds = compute_transfer_seconds(len(chunk), self._rate_mbps)
                delivery_time = max(delivery_time, earliest_time) + transfer_seconds
                if delivery_time - now > _CHUNK_SECONDS / 4:
                    await asyncio.sleep(delivery_time - now)
                writer.write(chunk)
                await writer.drain()
