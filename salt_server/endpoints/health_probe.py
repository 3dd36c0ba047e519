"""The client side of a health check, for a server on the same machine."""

from dataclasses import replace

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from salt_common.errors import ServerError
from salt_common.protocol.address import Address

_TIMEOUT_SECONDS = 3.0
_LOOPBACK_BY_WILDCARD_HOST = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def check_health(listen: str) -> None:
    """Raise ServerError unless a server reports SERVING on the plaintext port that it bound as `listen`."""
    address = Address.parse(listen)
    address = replace(address, host=_LOOPBACK_BY_WILDCARD_HOST.get(address.host, address.host))
    with grpc.insecure_channel(str(address), [("grpc.enable_http_proxy", 0)]) as channel:
        stub = health_pb2_grpc.HealthStub(channel)
        try:
            status = stub.Check(health_pb2.HealthCheckRequest(), timeout=_TIMEOUT_SECONDS).status
        except grpc.RpcError:
            status = health_pb2.HealthCheckResponse.UNKNOWN
    if status != health_pb2.HealthCheckResponse.SERVING:
        raise ServerError(f"No server is ready at {address}. Wait for it to start, or see its log.")
