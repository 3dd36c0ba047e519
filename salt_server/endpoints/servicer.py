"""The four methods of salt.v1.Tail: each decodes its request, calls the service, and encodes the response.

A prediction is small, and is decoded on the event loop or with its dynamic batch. A batch is decoded and encoded on its
training worker, so it does not block the event loop, and takes no more memory in the queue than on the wire.
"""

from functools import partial

import numpy as np

from salt_common.codecs.base import Codec
from salt_common.codecs.quantization import QuantizedBatch
from salt_common.errors import InputError, LimitError
from salt_common.limits import MAX_ECHO_BYTES
from salt_common.protocol import tensors
from salt_common.protocol.decoders import SerializedDecoder
from salt_common.protocol.generated import tail_pb2 as pb
from salt_server.runtime.route import Route
from salt_server.scheduling.dynamic_batch import Prediction
from salt_server.services.context import RequestContext
from salt_server.services.tail import ForwardState, TailService


class TailServicer:
    """Adapts a TailService to protobuf messages. Its methods have the names of the RPCs.

    Each method raises InputError or LimitError for an invalid request, and ModelMismatchError for another fingerprint.
    With a `decoder_id`, the features are coefficients, and DecoderNotFoundError asks the client for the decoder.
    PermissionDeniedError and QuotaExceededError report a call beyond the device's grant.
    """

    def __init__(self, service: TailService) -> None:
        self._service = service

    async def Describe(self, request: pb.DescribeRequest, context: RequestContext) -> pb.DescribeResponse:
        """Return the metadata of the requested version and split, or only the request's `echo` if that is set."""
        echo = request.echo  # each read of a bytes field copies it
        if len(echo) > MAX_ECHO_BYTES:
            raise LimitError(f"echo has {len(echo):,} bytes. Send at most {MAX_ECHO_BYTES:,}.")
        if echo:
            return pb.DescribeResponse(echo=echo)
        selector = request.model if request.HasField("model") else None
        model_info = await self._service.describe_model(selector, request.fingerprint, request.split, context)
        return model_info.to_message()

    async def FetchHead(self, request: pb.FetchHeadRequest, context: RequestContext) -> pb.FetchHeadResponse:
        """Return the head as an ONNX file."""
        return pb.FetchHeadResponse(onnx=await self._service.find_head(request.fingerprint, context))

    async def Forward(self, request: pb.ForwardRequest, context: RequestContext) -> pb.ForwardResponse:
        """Return the logits of the features, and the ID of their cached graph if `keep_graph` is set."""
        if request.keep_graph:
            self._service.require_train_scope(context)
        route = await self._find_route(request, context)
        batch_size = _validate_features(request.features, route)
        self._service.charge_samples(batch_size, context)
        if request.keep_graph:
            return await self._service.run_on_worker(lambda: self._forward_and_cache(request, route, context), context)
        if batch_size > 1 or request.deterministic:
            return await self._service.run_on_worker(lambda: self._forward_batch(request, route, context), context)
        sample = tensors.read_sample(request.features, route.input_shape)
        codec = tensors.read_codec(request.features.codec)
        logits = await self._service.predict(Prediction(route, sample, codec.exact), context)
        return pb.ForwardResponse(logits=tensors.pack(logits, codec.for_logits))

    async def Backward(self, request: pb.BackwardRequest, context: RequestContext) -> pb.BackwardResponse:
        """Return the gradient of the features. Raise GraphNotFoundError if `graph_id` is not in the cache."""
        self._service.require_train_scope(context)
        # A cached graph holds its route, whose decoder may have been evicted, or whose version removed, since.
        route = None if request.HasField("graph_id") else await self._find_route(request, context)
        if not request.WhichOneof("target"):
            raise InputError("Backward has no target. Send labels or logits_gradient.")
        if not request.WhichOneof("source"):
            raise InputError("Backward has no source. Send graph_id or features.")
        gradient_codec = tensors.read_codec(request.gradient_codec)
        if route:
            self._service.charge_samples(_validate_features(request.features, route), context, is_gradient=True)
            get_state = partial(self._build_graph, request.features, route, context)
        else:
            self._service.charge_cached_graph(request.graph_id, context)
            get_state = partial(self._service.pop_graph, request.graph_id, context)
        return await self._service.run_on_worker(
            lambda: self._backward_batch(request, get_state(), gradient_codec, context), context
        )

    async def _find_route(self, request: pb.ForwardRequest | pb.BackwardRequest, context: RequestContext) -> Route:
        if content := request.decoder:
            decoder = SerializedDecoder(request.fingerprint, content)
            route = await self._service.add_decoder(decoder, context)
            if request.decoder_id != decoder.decoder_id:
                raise InputError(f"decoder_id does not match fingerprint and decoder. Send {decoder.decoder_id.hex()}.")
            return route
        if request.decoder_id:
            return self._service.find_decoder(request.decoder_id, context)
        return await self._service.find_route(request.fingerprint, context)

    def _forward_batch(self, request: pb.ForwardRequest, route: Route, context: RequestContext) -> pb.ForwardResponse:
        features, codec = _unpack_features(request.features, route)
        logits = self._service.compute_logits(route, features, codec.exact, context)
        return pb.ForwardResponse(logits=tensors.pack(logits, codec.for_logits))

    def _forward_and_cache(
        self, request: pb.ForwardRequest, route: Route, context: RequestContext
    ) -> pb.ForwardResponse:
        state = self._build_graph(request.features, route, context)
        codec = tensors.read_codec(request.features.codec)
        logits = tensors.pack(self._service.get_logits(state, context), codec.for_logits)
        return pb.ForwardResponse(logits=logits, graph_id=self._service.cache_graph(state, context))

    def _backward_batch(
        self, request: pb.BackwardRequest, state: ForwardState, gradient_codec: Codec, context: RequestContext
    ) -> pb.BackwardResponse:
        if request.HasField("labels"):
            labels = np.array(request.labels.values, np.int64)
            loss, gradient = self._service.compute_loss_gradient(state, labels, context)
        else:
            logits_shape = (state.graph.class_count,)
            grad_output = tensors.unpack(request.logits_gradient, logits_shape, state.route.split.max_batch)
            loss = 0.0
            gradient = self._service.compute_gradient(state, grad_output, context)
        # By the chain rule, the mask and scale of the features' drops also apply to their gradient.
        drop_patterns = list(state.drop_patterns)
        if request.HasField("gradient_drops"):
            drop_patterns.append(tensors.read_drops(request.gradient_drops))
        return pb.BackwardResponse(gradient=tensors.pack(gradient, gradient_codec, drop_patterns), loss=loss)

    def _build_graph(self, tensor: pb.Tensor, route: Route, context: RequestContext) -> ForwardState:
        features, codec = _unpack_features(tensor, route)
        drop_patterns = tuple(map(tensors.read_drops, tensor.drops))
        return self._service.forward_with_graph(route, features, codec.exact, drop_patterns, context)


def _validate_features(tensor: pb.Tensor, route: Route) -> int:
    """Run the checks that need no decoding, and return the batch size."""
    if len(tensor.drops) > 1:
        raise InputError(f"features has {len(tensor.drops)} drop patterns. Send at most 1, for the upload.")
    return tensors.check_shape(tensor.shape, route.input_shape, route.split.max_batch)


def _unpack_features(tensor: pb.Tensor, route: Route) -> tuple[QuantizedBatch, Codec]:
    return tensors.unpack_quantized(tensor, route.input_shape, route.split.max_batch), tensors.read_codec(tensor.codec)
