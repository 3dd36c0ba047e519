"""The Check method of gRPC's health service. Watch is omitted, since an unauthenticated peer could keep it open."""

import asyncio
import threading
from typing import Any

import grpc
from grpc.aio import ServicerContext
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from salt_common.errors import SaltError, ServerOverloadedError, UnreachableError
from salt_common.protocol.generated import tail_pb2 as pb
from salt_server.endpoints.messages import parse_request
from salt_server.endpoints.open_call import OpenCall
from salt_server.endpoints.transfers import TransferMonitor

HEALTH_SERVICE = "grpc.health.v1.Health"

_TAIL_SERVICE = pb.DESCRIPTOR.services_by_name["Tail"].full_name
_KNOWN_SERVICES = ("", _TAIL_SERVICE, HEALTH_SERVICE)
_READ_TIMEOUT_SECONDS = 2.0
_MAX_PENDING_READS = 256


def create_health_handler(draining: threading.Event, monitor: TransferMonitor | None = None) -> grpc.GenericRpcHandler:
    """Return the handler of the health service, which needs no token.

    Args:
        draining: Once it is set, the status is NOT_SERVING.
        monitor: Bounds the memory of the requests. It is needed on a port that accepts large messages.
    """
    pending_calls: dict[OpenCall, None] = {}  # oldest first

    async def read_service_name(call: OpenCall) -> str:
        if len(pending_calls) >= _MAX_PENDING_READS:
            oldest_call = next(iter(pending_calls))
            del pending_calls[oldest_call]
            oldest_call.abort(
                ServerOverloadedError(f"Over {_MAX_PENDING_READS} health checks are incomplete. Retry later.")
            )
        pending_calls[call] = None
        error = UnreachableError(f"The health check's message did not arrive within {_READ_TIMEOUT_SECONDS:g} s.")
        timer = asyncio.get_running_loop().call_later(_READ_TIMEOUT_SECONDS, call.abort, error)
        try:
            return parse_request(HealthCheckRequest, await call.read_message()).service
        finally:
            timer.cancel()
            pending_calls.pop(call, None)

    async def check_health(_: Any, context: ServicerContext) -> bytes:
        call = monitor.register_call(context) if monitor else OpenCall(context)
        try:
            service = await read_service_name(call)
        except SaltError as error:
            await call.send_error(error)
        response = HealthCheckResponse(status="NOT_SERVING" if draining.is_set() else "SERVING").SerializeToString()
        call.start_download(len(response))
        if service not in _KNOWN_SERVICES:
            await context.abort(grpc.StatusCode.NOT_FOUND, f"Unknown service. Request {_TAIL_SERVICE}.")
        return response

    handlers = {"Check": grpc.stream_unary_rpc_method_handler(check_health)}
    return grpc.method_handlers_generic_handler(HEALTH_SERVICE, handlers)
