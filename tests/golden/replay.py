"""Send and parse serialized messages without SALT's code, so that only field numbers and bytes matter."""

import asyncio
from contextlib import closing

from aioquic.asyncio import QuicConnectionProtocol
from aioquic.quic.configuration import QuicConfiguration
from aioquic.quic.connection import QuicConnection
from aioquic.quic.events import DatagramFrameReceived
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

TIMEOUT_SECONDS = 30


class DatagramClient(QuicConnectionProtocol):
    """Queues the datagrams that it receives."""

    def __init__(self, quic):
        super().__init__(quic)
        self.datagrams = asyncio.Queue()

    def quic_event_received(self, event):
        super().quic_event_received(event)
        if isinstance(event, DatagramFrameReceived):
            self.datagrams.put_nowait(event.data)


def parse_fields(message):
    """Map each field number of a serialized message to its last value: bytes, or the bits of a number as an int."""
    return {field.field_number: field.data for field in UnknownFieldSet(Empty.FromString(message))}


def exchange_datagrams(address, credentials, hello, fragments):
    """Send `hello` on the first QUIC stream and `fragments` as datagrams, and return the first datagram received."""
    host, port = address.split(":")
    configuration = QuicConfiguration(
        alpn_protocols=["salt/1"],
        cadata=credentials["authority"].encode(),
        server_name=credentials["server_name"],
        max_datagram_frame_size=65536,
    )
    quic = QuicConnection(configuration=configuration)

    async def run_exchange():
        # aioquic's connect() needs IPv6, which many containers lack.
        loop = asyncio.get_running_loop()
        transport, client = await loop.create_datagram_endpoint(lambda: DatagramClient(quic), local_addr=(host, 0))
        with closing(transport), closing(client):
            client.connect((host, int(port)))
            await client.wait_connected()
            reader, writer = await client.create_stream()
            writer.write(hello)
            writer.write_eof()
            assert await reader.read() == b"", "the server rejected the Hello"
            for fragment in fragments:
                quic.send_datagram_frame(fragment)
            client.transmit()
            return await client.datagrams.get()

    return asyncio.run(asyncio.wait_for(run_exchange(), TIMEOUT_SECONDS))
