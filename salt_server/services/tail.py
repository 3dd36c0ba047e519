"""The tail's forward and backward passes, on arrays. The endpoints convert between these and protobuf messages."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import TypeVar

from salt_common.channel.drop_pattern import DropPattern
from salt_common.codecs.quantization import QuantizedBatch
from salt_common.errors import DecoderNotFoundError, GraphNotFoundError, InputError, PermissionDeniedError
from salt_common.protocol.decoders import SerializedDecoder
from salt_common.protocol.model_info import ModelInfo
from salt_common.utils.typing import Floats, Indices
from salt_server.accounting.ledger import UsageKey
from salt_server.accounting.meter import Charge, UsageMeter
from salt_server.auth.admission import AdmissionController
from salt_server.runtime.executor import ForwardPass
from salt_server.runtime.route import Route
from salt_server.runtime.served_model import ServedModel
from salt_server.scheduling.decoder_cache import DecoderCache
from salt_server.scheduling.dynamic_batch import Prediction
from salt_server.scheduling.graph_cache import GraphCache
from salt_server.scheduling.scheduler import Scheduler
from salt_server.services.context import RequestContext
from salt_server.services.models import ModelRouter
from salt_server.services.splits import SplitRouter

T = TypeVar("T")


@dataclass(frozen=True)
class ForwardState:
    """An autograd graph, with its route, the simulated drops of its inputs, and the key that counts its samples."""

    route: Route
    graph: ForwardPass
    drop_patterns: tuple[DropPattern, ...]
    usage_key: UsageKey


class TailService:
    """Runs the tails of the served models for authenticated clients, within their grants.

    The coroutines are for the event loop. The methods that compute block their thread, so call them inside
    `run_on_worker`. All inputs must already be charged, and `exact` selects float32 over reduced
    precision. A method that finds a version raises what `ModelRouter` does, and records the version in the context.
    """

    def __init__(
        self,
        models: ModelRouter,
        scheduler: Scheduler,
        graph_cache: GraphCache[ForwardState],
        decoder_cache: DecoderCache,
        admission: AdmissionController,
        meter: UsageMeter,
    ) -> None:
        self._models = models
        self._scheduler = scheduler
        self._graph_cache = graph_cache
        self._decoder_cache = decoder_cache
        self._admission = admission
        self._meter = meter

    async def replace_models(self, models: Sequence[ServedModel]) -> None:
        """Route new calls to `models`. The open calls and cached graphs of a removed version finish."""
        self._decoder_cache.evict_versions(self._models.replace_models(models))

    async def describe_model(
        self, selector: str | None, fingerprint: str, split: str, context: RequestContext
    ) -> ModelInfo:
        """Return the result of `ModelRouter.describe_model`."""
        model_info = await self._models.describe_model(selector, fingerprint, split, context.grant)
        context.version = model_info.model_version
        return model_info

    async def find_head(self, fingerprint: str, context: RequestContext) -> bytes:
        """Return the ONNX file of the head that `fingerprint` identifies."""
        router, split = await self.find_split(fingerprint, context)
        return await router.get_head(split)

    async def find_route(self, fingerprint: str, context: RequestContext) -> Route:
        """Return the route of features at the split that `fingerprint` identifies."""
        with context.metrics.time_stage("queue"):
            router, split = await self.find_split(fingerprint, context)
            return await router.get_route(split)

    def find_decoder(self, decoder_id: bytes, context: RequestContext) -> Route:
        """Return the route through a decoder of the calling device. Raise DecoderNotFoundError on a miss."""
        route = self._decoder_cache.get(context.device_id, decoder_id)
        if not context.grant.allows_model(route.version.name):
            raise DecoderNotFoundError("The grant changed after the upload. Send the decoder and the fingerprint.")
        context.version = route.version
        return route

    async def add_decoder(self, decoder: SerializedDecoder, context: RequestContext) -> Route:
        """Validate a decoder, cache it for the calling device, and return the route through it.

        Raises:
            InputError: The decoder is invalid, or is not for the features of its fingerprint's split.
        """
        with context.metrics.time_stage("queue"):
            router, split_name = await self.find_split(decoder.fingerprint, context)
            split = (await router.get_route(split_name)).split
        decoder_id, route = await self.run_on_worker(
            lambda: (decoder.decoder_id, replace(Route.load(split, decoder.content), version=router.version)), context
        )
        if self._models.is_served(router):  # it may have been removed meanwhile
            self._decoder_cache.put(context.device_id, decoder_id, route)
        return route

    def require_train_scope(self, context: RequestContext) -> None:
        """Raise PermissionDeniedError unless the calling device may have gradients."""
        if context.grant.scope != "train":
            raise PermissionDeniedError(
                f"This device's token has the scope {context.grant.scope}, which allows no gradients.\n"
                "Ask the server's owner for a grant with --scope train."
            )

    def charge_samples(self, count: int, context: RequestContext, *, is_gradient: bool = False) -> None:
        """Count the samples of a routed call. Raise QuotaExceededError if they exceed the device's quota."""
        context.charge = self._meter.reserve_samples(
            context.device_id, context.version.name, context.grant.daily_quota, count, is_gradient=is_gradient
        )

    def charge_cached_graph(self, graph_id: bytes, context: RequestContext) -> None:
        """Count the samples of a cached forward pass as gradients instead of predictions, which needs no quota.

        Raises:
            GraphNotFoundError: The calling client has no such graph, or may no longer use its model.
        """
        state = self._graph_cache.get(context.client_id, graph_id)
        if not context.grant.allows_model(state.route.version.name):
            raise GraphNotFoundError("The grant changed after the forward pass. Send the features again.")
        context.version = state.route.version
        context.charge = Charge(state.usage_key, -state.graph.batch_size, state.graph.batch_size)

    async def predict(self, prediction: Prediction, context: RequestContext) -> Floats:
        """Return the logits of one sample, computed in a dynamic batch with priority over training.

        Raises:
            InputError: The sample is malformed, or its decoder makes a value too large.
            ServerOverloadedError: The sample exceeds the queue's remaining budget.
        """
        # The call's slot covers a sample of the served split, but an earlier split's may be larger.
        sample = prediction.sample
        sample_bytes = len(sample) if isinstance(sample, bytes) else sample.codes.nbytes
        excess_bytes = sample_bytes - self._admission.sample_bytes
        with self._admission.hold_bytes(context.client_id, excess_bytes) if excess_bytes > 0 else nullcontext():
            return await self._scheduler.predict(context.client_id, prediction, context.metrics)

    async def run_on_worker(self, function: Callable[[], T], context: RequestContext) -> T:
        """Return the result of `function`, run on a training worker. Its time outside the tail counts as codec time."""

        def run_timed() -> T:
            with context.metrics.time_stage("codec"):
                return function()

        return await self._scheduler.submit(context.client_id, run_timed, context.metrics, context.version.name)

    def compute_logits(self, route: Route, inputs: QuantizedBatch, exact: bool, context: RequestContext) -> Floats:
        """Return the logits of `inputs`, without an autograd graph."""
        features = route.decode(inputs)
        with context.metrics.time_stage("tail"):
            return route.split.tail.predict(features, exact=exact)

    def forward_with_graph(
        self,
        route: Route,
        inputs: QuantizedBatch,
        exact: bool,
        drop_patterns: tuple[DropPattern, ...],
        context: RequestContext,
    ) -> ForwardState:
        """Run the forward pass, and return its autograd graph together with the inputs' `drop_patterns`."""
        assert context.charge
        usage_key = context.charge.key
        features = route.decode(inputs)
        with context.metrics.time_stage("tail"):
            graph = route.split.tail.forward_with_graph(features, exact=exact)
        return ForwardState(route, graph, drop_patterns, usage_key)

    def get_logits(self, state: ForwardState, context: RequestContext) -> Floats:
        """Return the logits of a forward pass. On a GPU, this waits for the pass to finish."""
        with context.metrics.time_stage("tail"):
            return state.graph.get_logits()

    def cache_graph(self, state: ForwardState, context: RequestContext) -> bytes:
        """Cache a forward pass for the calling client, and return its graph ID."""
        # The graph keeps its decoder alive, even after the decoder cache has evicted it.
        size_bytes = state.graph.batch_size * state.route.split.tail.graph_bytes + state.route.decoder_bytes
        return self._graph_cache.put(context.client_id, state, size_bytes)

    def pop_graph(self, graph_id: bytes, context: RequestContext) -> ForwardState:
        """Remove and return a forward pass that the calling client cached. Raise GraphNotFoundError on a miss."""
        return self._graph_cache.pop(context.client_id, graph_id)

    def compute_gradient(self, state: ForwardState, grad_output: Floats, context: RequestContext) -> Floats:
        """Return the gradient of the inputs, given `grad_output`, the gradient of the logits.

        Raises:
            InputError: `grad_output` has another batch size than the forward pass.
        """
        batch_size = state.graph.batch_size
        if len(grad_output) != batch_size:
            raise InputError(f"logits_gradient has {len(grad_output)} rows. Send {batch_size}, one for each sample.")
        with context.metrics.time_stage("tail"):
            gradient = state.graph.compute_gradient(grad_output)
        return state.route.backward(gradient)

    def compute_loss_gradient(
        self, state: ForwardState, labels: Indices, context: RequestContext
    ) -> tuple[float, Floats]:
        """Return the mean cross-entropy for the nonnegative `labels`, and its gradient with respect to the inputs.

        Raises:
            InputError: `labels` has another batch size than the forward pass, or a label is not a class index.
        """
        batch_size = state.graph.batch_size
        class_count = state.graph.class_count
        if len(labels) != batch_size:
            raise InputError(f"labels has {len(labels)} values. Send {batch_size}, one for each sample.")
        if labels.max() >= class_count:
            raise InputError(f"labels contains {labels.max()}. Send class indices from 0 to {class_count - 1}.")
        with context.metrics.time_stage("tail"):
            loss, gradient = state.graph.compute_loss_gradient(labels)
        return loss, state.route.backward(gradient)

    async def find_split(self, fingerprint: str, context: RequestContext) -> tuple[SplitRouter, str]:
        """Return the version and the name of the split that `fingerprint` identifies."""
        router, split = await self._models.find_fingerprint(fingerprint, context.grant)
        context.version = router.version
        return router, split
