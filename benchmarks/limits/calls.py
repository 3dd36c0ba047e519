"""Calls past a limit, for a server of the demo model on loopback. Each case has a connection of its own."""

import socket
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial

import grpc
import numpy as np
import zstandard

from benchmarks.limits.files import write_classes
from benchmarks.limits.measurement import Case
from salt_client import Channel, connect, train
from salt_client.transport.quic_socket import QuicSocket
from salt_common.protocol.address import Address
from salt_common.protocol.generated import tail_pb2 as pb

RATE = 20
"""The server's --rate. It is below the default so that one sequential client can exceed it."""

_TAIL = "/salt.v1.Tail/"
_SAMPLE_SHAPE = (64, 4, 4)
_SAMPLE_BYTES = 4 * 64 * 4 * 4
_MAX_MESSAGE_BYTES = 1024 * 4 * (32 * 16 * 16 + 10) + (8 << 20) + (64 << 10)  # a batch at the earliest split
_TIMEOUT_SECONDS = 10
_TOO_LARGE = "RESOURCE_EXHAUSTED.*(larger than max|payloads)"

RequestContext = Callable[[], object]


def create_tensor(batch_size: int = 1, **fields: object) -> pb.Tensor:
    defaults = {"codec": {"encoding": "ENCODING_FP32"}, "payload": bytes(_SAMPLE_BYTES)}
    return pb.Tensor(shape=(batch_size, *_SAMPLE_SHAPE), **defaults | fields)


def create_compressed_tensor(size: int) -> pb.Tensor:
    codec = {"encoding": "ENCODING_FP32", "compression": "COMPRESSION_ZSTD"}
    return create_tensor(codec=codec, payload=zstandard.compress(bytes(size), 1))


def create_call_cases(address: str, health_address: str) -> list[Case]:
    def open_channel() -> grpc.Channel:
        return grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])

    def prepare_call(path: str, content: bytes, channel: grpc.Channel | None = None) -> RequestContext:
        return partial((channel or open_channel()).unary_unary(path), content, timeout=_TIMEOUT_SECONDS)

    def get_fingerprint() -> str:
        return pb.DescribeResponse.FromString(prepare_call(_TAIL + "Describe", b"")()).fingerprint

    def prepare_forward(
        features: pb.Tensor, channel: grpc.Channel | None = None, keep_graph: bool = False
    ) -> RequestContext:
        request = pb.ForwardRequest(fingerprint=get_fingerprint(), features=features, keep_graph=keep_graph)
        return prepare_call(_TAIL + "Forward", request.SerializeToString(), channel)

    def prepare_burst(call_count: int) -> RequestContext:
        call = prepare_call(_TAIL + "Describe", b"")
        return lambda: [call() for _ in range(call_count)]

    def prepare_open_calls(call_count: int) -> RequestContext:
        def stall_upload() -> Iterator[bytes]:
            threading.Event().wait(_TIMEOUT_SECONDS)
            yield b""

        channel = open_channel()
        open_calls = [channel.stream_unary(_TAIL + "Forward").future(stall_upload()) for _ in range(call_count - 1)]
        time.sleep(0.3)
        return lambda: (prepare_call(_TAIL + "Describe", b"", channel)(), open_calls)

    def prepare_evicted_graph(graph_count: int) -> RequestContext:
        channel = open_channel()
        forward = prepare_forward(create_tensor(), channel, keep_graph=True)
        first_graph_id, *_ = (pb.ForwardResponse.FromString(forward()).graph_id for _ in range(graph_count))
        fields = {"labels": {"values": [0]}, "gradient_codec": {"encoding": "ENCODING_FP32"}}
        request = pb.BackwardRequest(fingerprint=get_fingerprint(), graph_id=first_graph_id, **fields)
        return prepare_call(_TAIL + "Backward", request.SerializeToString(), channel)

    def prepare_health_check(size: int) -> RequestContext:
        channel = grpc.insecure_channel(health_address, [("grpc.enable_http_proxy", 0)])
        return prepare_call("/grpc.health.v1.Health/Check", bytes(size), channel)

    def prepare_hello(size: int) -> RequestContext:
        server = Address.parse(address)
        quic_socket = QuicSocket(server, socket.getaddrinfo(server.host, server.port, type=socket.SOCK_DGRAM)[0], None)
        hello = pb.Hello(fingerprint="a" * (size - 3)).SerializeToString()
        return partial(quic_socket.authenticate, hello, time.monotonic() + _TIMEOUT_SECONDS)

    def prepare_echo(size: int) -> RequestContext:
        return prepare_call(_TAIL + "Describe", pb.DescribeRequest(echo=bytes(size)).SerializeToString())

    def prepare_reflection(size: int) -> RequestContext:
        request = pb.FetchHeadRequest(fingerprint="a" * size).SerializeToString()  # field 1 is a string in both
        return prepare_call("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", request)

    # fmt: off
    table = [
        ("batch", (1025, 2**32 - 1), lambda size: prepare_forward(create_tensor(size)), "RESOURCE_EXHAUSTED.*batch"),
        ("message bytes", (_MAX_MESSAGE_BYTES + 1, 256 << 20),
         lambda size: prepare_call(_TAIL + "Forward", bytes(size)), _TOO_LARGE),
        ("bytes outside payloads", (65_538, 4 << 20),
         lambda size: prepare_call(_TAIL + "Forward", b"\x18\x00" * (size // 2)), _TOO_LARGE),
        ("reflection bytes", (65_537, 4 << 20), prepare_reflection, "RESOURCE_EXHAUSTED.*reflection"),
        ("echo bytes", ((4 << 20) + 1,), prepare_echo, "RESOURCE_EXHAUSTED.*echo"),
        ("decompressed bytes", (_SAMPLE_BYTES + 1, 1 << 30),
         lambda size: prepare_forward(create_compressed_tensor(size)), "INVALID_ARGUMENT.*(compress|bytes)"),
        ("tensor values", (1.01e15, 3e38),
         lambda value: prepare_forward(create_tensor(payload=np.full(_SAMPLE_SHAPE, value, np.float32).tobytes())),
         "INVALID_ARGUMENT.*1e15"),
        ("drop patterns", (2, 5000), lambda count: prepare_forward(create_tensor(drops=[{"rates": [0.5]}] * count)),
         "INVALID_ARGUMENT.*drop patterns"),
        ("packets of a drop pattern", (1025, 2**32 - 1),
         lambda count: prepare_forward(create_tensor(drops=[{"rates": [0.5], "packets": count}])),
         "INVALID_ARGUMENT.*packets"),
        ("calls in a burst", (5 * RATE,), prepare_burst, "RESOURCE_EXHAUSTED.*rate"),
        ("open calls", (17,), prepare_open_calls, "RESOURCE_EXHAUSTED.*16 calls"),
        ("cached graphs", (17,), prepare_evicted_graph, "NOT_FOUND"),
        ("health check bytes", (1025, 64 << 20), prepare_health_check, _TOO_LARGE),
        ("Hello bytes", (2049, 1 << 20), prepare_hello, "ConnectionResetError"),
        ("deadline", (1.001, 1e9), lambda seconds: partial(connect, address, datagram=True, deadline=seconds),
         "InputError.*deadline"),
        ("classes", (1,), lambda count: partial(train, connect(address), write_classes(count)), "InputError.*class"),
        ("noise ratio", (1e-3,),
         lambda noise: lambda: connect(address, channel=Channel(noise=noise)).create_prediction_client(),
         "InputError.*at least 0.1"),
    ]
    # fmt: on
    return [Case(name, values, prepare, lambda call: call(), pattern) for name, values, prepare, pattern in table]
