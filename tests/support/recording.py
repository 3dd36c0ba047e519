"""A loopback proxy in front of a real server, which records and decodes every request that a device sends."""

import asyncio
import math
import threading
from contextlib import ExitStack, contextmanager

import grpc
import numpy as np
from aioquic.asyncio import QuicConnectionProtocol
from aioquic.asyncio.server import QuicServer
from aioquic.quic.events import DatagramFrameReceived, StreamDataReceived

from salt_common.codecs.base import Codec
from salt_common.protocol import tensors
from salt_common.protocol.fragmentation import ReassemblyBuffer
from salt_common.protocol.generated import tail_pb2 as pb
from salt_common.protocol.quic import create_quic_configuration
from salt_server.auth.certificates import load_quic_identity

_CHANNEL_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
_METHODS = tuple(pb.DESCRIPTOR.services_by_name["Tail"].methods_by_name)


class RecordingProxy:
    """`requests` holds the gRPC requests in order of arrival, and `datagram_features` each reassembled prediction.

    The next `failure_count` Forward calls, of any kind, are recorded and then answered with UNAVAILABLE.
    """

    def __init__(self, channel):
        self.address = None
        self.describe_response = None
        self.requests = []
        self.datagram_features = []
        self.failure_count = 0
        self._channel = channel

    def clear(self):
        self.requests.clear()
        self.datagram_features.clear()

    def get_tensors(self, field):
        """Return the Tensor messages in `field` of all requests that set it."""
        return [
            getattr(request, field) for request in self.requests if hasattr(request, field) and request.HasField(field)
        ]

    def get_batches(self, field="features"):
        """Return each tensor in `field`, decoded to one flat row for each sample."""
        return [
            tensors.unpack(tensor, tensor.shape[1:], tensor.shape[0]).reshape(tensor.shape[0], -1)
            for tensor in self.get_tensors(field)
        ]

    def get_features(self):
        """Return one flat row for each sample that was sent by either transport."""
        return np.concatenate([*self.get_batches(), *self.datagram_features])

    def get_labels(self):
        return np.array([label for labels in self.get_tensors("labels") for label in labels.values])

    async def call_server(self, method, request):
        call = self._channel.unary_unary(f"/salt.v1.Tail/{method}")
        content = await asyncio.to_thread(call, request.SerializeToString(), timeout=60)
        return getattr(pb, f"{method}Response").FromString(content)

    def create_handler(self, method):
        async def handle_request(content, context):
            request = getattr(pb, f"{method}Request").FromString(content)
            self.requests.append(request)
            if method.startswith("Forward") and self.failure_count:
                self.failure_count -= 1
                await context.abort(grpc.StatusCode.UNAVAILABLE, "Injected failure.")
            try:
                response = await self.call_server(method, request)
            except grpc.RpcError as error:
                await context.abort(error.code(), error.details(), tuple(error.trailing_metadata()))
            if method == "Describe" and response.fingerprint:
                response.datagram = True
                self.describe_response = response
            return response.SerializeToString()

        return grpc.unary_unary_rpc_method_handler(handle_request)


class _DatagramSession(QuicConnectionProtocol):
    """QUIC is encrypted, so the proxy terminates it, and gets the logits from the server by gRPC."""

    def __init__(self, quic, proxy):
        super().__init__(quic)
        self._connection = quic
        self._proxy = proxy
        self._reassembly_buffers = {}
        self._tasks = []

    def quic_event_received(self, event):
        if isinstance(event, StreamDataReceived) and event.end_stream:
            self._connection.send_stream_data(0, b"", end_stream=True)
        elif isinstance(event, DatagramFrameReceived):
            fragment = pb.FeatureFragment.FromString(event.data)
            size = math.prod(self._proxy.describe_response.feature_shape)
            reassembly_buffer = self._reassembly_buffers.setdefault(fragment.request_id, ReassemblyBuffer(size))
            if (
                fragment.HasField("codec")
                and reassembly_buffer.add(fragment)
                and reassembly_buffer.received_fraction == 1
            ):
                features = reassembly_buffer.get_features(rescale=False)[None]
                self._proxy.datagram_features.append(features)
                self._tasks.append(asyncio.create_task(self._send_response(fragment.request_id, features)))

    async def _send_response(self, request_id, features):
        describe_response = self._proxy.describe_response
        tensor = tensors.pack(features.reshape(1, *describe_response.feature_shape), Codec())
        request = pb.ForwardRequest(fingerprint=describe_response.fingerprint, features=tensor)
        response = await self._proxy.call_server("Forward", request)
        content = pb.PredictResponse(logits=response.logits, arrived=1).SerializeToString()
        fragment = pb.ResponseFragment(request_id=request_id, count=1, content=content)
        self._connection.send_datagram_frame(fragment.SerializeToString())
        self.transmit()


async def _start_listeners(proxy):
    server = grpc.aio.server(options=[("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", -1)])
    handlers = {method: proxy.create_handler(method) for method in _METHODS}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("salt.v1.Tail", handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    (certificate,), key = load_quic_identity(None)()
    settings = create_quic_configuration(is_client=False, certificate=certificate, private_key=key)
    _, quic_server = await asyncio.get_running_loop().create_datagram_endpoint(
        lambda: QuicServer(configuration=settings, create_protocol=lambda quic, **_: _DatagramSession(quic, proxy)),
        local_addr=("127.0.0.1", port),
    )
    proxy.address = f"127.0.0.1:{port}"
    return server, quic_server


async def _stop_listeners(server, quic_server):
    quic_server.close()
    await server.stop(None)


@contextmanager
def record_traffic(server_address):
    """Yield a RecordingProxy, whose `address` serves gRPC and datagrams in place of the plain-text server."""
    with ExitStack() as stack:
        proxy = RecordingProxy(stack.enter_context(grpc.insecure_channel(str(server_address), _CHANNEL_OPTIONS)))
        loop = asyncio.new_event_loop()
        stack.callback(loop.close)
        thread = threading.Thread(target=loop.run_forever, daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(loop.call_soon_threadsafe, loop.stop)
        listeners = asyncio.run_coroutine_threadsafe(_start_listeners(proxy), loop).result()
        stack.callback(lambda: asyncio.run_coroutine_threadsafe(_stop_listeners(*listeners), loop).result())
        yield proxy
