"""The gRPC handlers of the Tail and reflection services.

Calls are unary on the wire, but are registered as receiving a stream of bytes. The message of a rejected call is then
never read, and a malformed one gets INVALID_ARGUMENT instead of gRPC's INTERNAL.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager
from typing import Any

import grpc
from grpc.aio import ServicerContext
from grpc_reflection.v1alpha import reflection, reflection_pb2

from salt_common.errors import LimitError, SaltError
from salt_common.protocol.generated import tail_pb2 as pb
from salt_common.utils.metrics import CallMetrics
from salt_server.endpoints.encrypted_servicer import EncryptedServicer
from salt_server.endpoints.health import HEALTH_SERVICE
from salt_server.endpoints.messages import parse_request
from salt_server.endpoints.middleware import Middleware
from salt_server.endpoints.open_call import OpenCall, Phase
from salt_server.endpoints.servicer import TailServicer
from salt_server.endpoints.transfers import TransferMonitor
from salt_server.limits import MAX_METADATA_BYTES
from salt_server.services.context import RequestContext
from salt_server.services.encrypted import EncryptedService
from salt_server.services.tail import TailService

_TAIL_DESCRIPTOR = pb.DESCRIPTOR.services_by_name["Tail"]
_METERED_REQUESTS = (pb.ForwardRequest, pb.BackwardRequest, pb.ForwardEncryptedRequest, pb.ForwardShareRequest)


class GrpcEndpoint:
    """Admits gRPC calls, reads their messages, and dispatches them to `service`."""

    def __init__(
        self, service: TailService, middleware: Middleware, monitor: TransferMonitor, server_id: bytes
    ) -> None:
        self._servicer = TailServicer(service)
        self._encrypted_servicer = EncryptedServicer(EncryptedService(service, server_id))
        self._middleware = middleware
        self._admission = middleware.admission
        self._monitor = monitor

    def create_handlers(self) -> list[grpc.GenericRpcHandler]:
        """Return the handlers of the Tail service and the reflection service."""
        tail_handlers = {method: self._create_method_handler(method) for method in _TAIL_DESCRIPTOR.methods_by_name}
        reflection_handlers = {"ServerReflectionInfo": grpc.stream_stream_rpc_method_handler(self._handle_reflection)}
        return [
            grpc.method_handlers_generic_handler(_TAIL_DESCRIPTOR.full_name, tail_handlers),
            grpc.method_handlers_generic_handler(reflection.SERVICE_NAME, reflection_handlers),
        ]

    def _create_method_handler(self, method: str) -> grpc.RpcMethodHandler:
        servicer_method = getattr(self._encrypted_servicer, method, None) or getattr(self._servicer, method)
        request_type = getattr(pb, _TAIL_DESCRIPTOR.methods_by_name[method].input_type.name)

        async def handle_call(_: Any, context: ServicerContext) -> bytes:
            call = self._monitor.register_call(context)
            try:
                with self._admit_call(method, call) as request_context:
                    call.client_id = request_context.client_id
                    response = await self._dispatch_request(call, request_context, request_type, servicer_method)
                    content = _serialize_response(response, request_context.metrics)
            except SaltError as error:
                await call.send_error(error)
            call.start_download(len(content))
            return content

        return grpc.stream_unary_rpc_method_handler(handle_call)

    async def _dispatch_request(
        self, call: OpenCall, context: RequestContext, request_type: Any, servicer_method: Any
    ) -> Any:
        """Read the call's request, and return the response of `servicer_method`."""
        content = await call.read_message()  # in no stage of the metrics: the client counts it as network time
        call.phase = Phase.QUEUE
        message_bytes = len(content) if content else 0
        self._monitor.consumed_bytes[call.peer] += message_bytes
        if request_type in _METERED_REQUESTS:
            context.metrics.bytes_up = message_bytes
        is_large = message_bytes > MAX_METADATA_BYTES  # the call's slot already covers a smaller message
        if is_large:
            self._admission.reserve_bytes(context.client_id, message_bytes)
        try:
            with context.metrics.time_stage("codec"):
                request = parse_request(request_type, content)
                del content  # the request holds a copy
                return await servicer_method(request, context)
        except asyncio.CancelledError:
            if call.error:
                raise call.error from None
            raise
        finally:
            if is_large:
                self._admission.release_bytes(context.client_id, message_bytes)

    async def _handle_reflection(self, _: Any, context: ServicerContext) -> AsyncIterator[bytes]:
        servicer = reflection.ReflectionServicer([_TAIL_DESCRIPTOR.full_name, HEALTH_SERVICE, reflection.SERVICE_NAME])
        call = self._monitor.register_call(context)
        try:
            with self._admit_call("Reflection", call) as request_context:
                call.client_id = request_context.client_id
                while (content := await call.read_message()) is not grpc.aio.EOF:
                    if len(content) > MAX_METADATA_BYTES:  # the response repeats the request
                        raise LimitError(
                            f"The reflection request has {len(content):,} bytes. Send at most {MAX_METADATA_BYTES:,}."
                        )
                    request = parse_request(reflection_pb2.ServerReflectionRequest, content)
                    yield next(servicer.ServerReflectionInfo([request], context)).SerializeToString()
        except SaltError as error:
            await call.send_error(error)

    def _admit_call(self, method: str, call: OpenCall) -> AbstractContextManager[RequestContext]:
        return self._middleware.admit_request(method, call.headers, call.peer, call.request_id)


def _serialize_response(response: Any, metrics: CallMetrics) -> bytes:
    if hasattr(response, "timing"):
        timing = response.timing
        timing.queue_seconds = metrics.seconds["queue"]
        timing.codec_seconds = metrics.seconds["codec"]
        timing.tail_seconds = metrics.seconds["tail"]
    content = response.SerializeToString()
    metrics.bytes_down = len(content)
    return content
