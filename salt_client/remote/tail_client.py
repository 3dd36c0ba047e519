"""The tail over gRPC. Features pass the defenses, the codec, the drops and the transport, in that order."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from salt_client.channel import Channel
from salt_client.defenses.base import Backward
from salt_client.defenses.gradient_verification import GradientVerifier
from salt_client.defenses.pipeline import DefensePipeline
from salt_client.defenses.prf import RandomSource, create_keyed_prf, load_or_create_noise_key
from salt_client.remote.backend import CallOptions, Seed, TailBackend
from salt_client.remote.gradient_probes import ProbedTail, RecordedCall, request_gradient
from salt_client.transport.grpc import GradientFormat, GrpcTransport, WireTensor
from salt_common.channel.drop_pattern import DropPattern
from salt_common.channel.interleaving import compute_packet_count
from salt_common.codecs.base import Codec, Codecs
from salt_common.errors import InputError
from salt_common.protocol import tensors
from salt_common.protocol.model_info import ModelInfo
from salt_common.utils.metrics import CallMetrics
from salt_common.utils.typing import Floats, Indices

_UPLINK = 0
_DOWNLINK = 1


@dataclass
class TailCall:
    """The state between a forward pass and its backward pass.

    Attributes:
        features: The defended and encoded batch. It is encoded once, so a repeated call sends the same bytes.
        codec: The codec of `features`.
        uplink_drops: The drops that `features` were encoded with.
        gradient_format: How the server must encode their gradient.
        defenses_backward: Maps the gradient of the defended features to that of the original ones.
        metrics: Accumulates the time and bytes of both passes.
        graph_id: Identifies the autograd graph that the server has cached, if any.
        logits: A copy of the forward pass's result, for the verifier.
    """

    features: WireTensor
    codec: Codec
    uplink_drops: tuple[DropPattern, ...]
    gradient_format: GradientFormat
    defenses_backward: Backward
    metrics: CallMetrics
    graph_id: bytes = b""
    logits: Floats | None = None


@dataclass(frozen=True)
class TailClient(TailBackend[TailCall]):
    """A served tail, with the settings under which features are sent to it. `dataclasses.replace` derives others.

    Attributes:
        transport: The connection to the server.
        channel: The defenses and the simulated drops.
        codecs: The wire formats.
        max_norm: The clip norm, or None for the norm that the server announces.
        nonce: Is appended to the device's secret noise key, to give a run independent noise. It is not secret.
        verifier: Checks the gradients for forgery, or None to trust them.
    """

    transport: GrpcTransport
    channel: Channel
    codecs: Codecs
    max_norm: float | None = None
    nonce: str = ""
    verifier: GradientVerifier | None = None

    @property
    def model_info(self) -> ModelInfo:
        """The server's description of its model."""
        return self.transport.model_info

    @property
    def clip_norm(self) -> float:
        """The L2 norm that the defenses are calibrated to."""
        return self.max_norm or self.model_info.feature_norm

    def forward(self, features: Floats, options: CallOptions) -> tuple[Floats, TailCall]:
        with options.metrics.time_stage("codec"):
            call = self.prepare_call(features, options)
            logits, call.graph_id = self.transport.forward(
                call.features, call.metrics, keep_graph=options.requires_grad, deterministic=options.seed is not None
            )
            if self.verifier and options.requires_grad:
                call.logits = logits.copy()
            return logits, call

    def backward(self, handle: TailCall, grad_output: Floats) -> Floats:
        """Return the features' gradient. They are uploaded again only if the server has evicted its graph."""
        with handle.metrics.time_stage("codec"):
            logits_gradient = tensors.pack(grad_output, handle.codec.for_logits)
            gradient, is_same_pass = request_gradient(
                self.transport,
                handle.features,
                handle.graph_id,
                logits_gradient,
                handle.gradient_format,
                handle.metrics,
            )
            if self.verifier:
                logits = handle.logits if is_same_pass else None
                request = (handle.features, handle.codec, handle.uplink_drops, logits, logits_gradient)
                call = RecordedCall(ProbedTail(self.transport, self.verifier), *request, handle.gradient_format)
                self.verifier.record_gradient(call, _flatten(gradient))
            return handle.defenses_backward(_flatten(gradient)).reshape(gradient.shape)

    def verify_pending_gradients(self) -> None:
        if self.verifier:
            self.verifier.verify_pending_gradients()

    def compute_loss_gradient(
        self, features: Floats, labels: Indices, options: CallOptions
    ) -> tuple[float, Floats] | None:
        """Send the labels, and get the result in one round trip, unless the verifier needs the logits' gradient."""
        if self.verifier:
            return None
        with options.metrics.time_stage("codec"):
            call = self.prepare_call(features, options)
            _validate_labels(labels)
            loss, gradient = self.transport.backward(
                call.gradient_format, call.metrics, features=call.features, labels=labels
            )
            return loss, call.defenses_backward(_flatten(gradient)).reshape(gradient.shape)

    def compute_logits(self, features: Floats, seed: Seed = None) -> Floats:
        """Return the logits of `features`, for which no gradient is needed. `seed` determines the drops."""
        return self.forward(features, CallOptions(seed=seed))[0]

    def measure_request_sizes(self, features: Floats) -> list[int]:
        """Return the bytes of the request that would classify each sample of `features` alone. Nothing is sent."""
        calls = (self.prepare_call(sample[None], CallOptions(seed=index)) for index, sample in enumerate(features))
        return [self.transport.measure_request_bytes(call.features) for call in calls]

    def simulate_upload(self, features: Floats, options: CallOptions) -> Floats:
        """Return the input that the tail would get from `forward`, after defenses, codec and drops. Nothing is sent."""
        return tensors.unpack(self.prepare_call(features, options).features, features.shape[1:], len(features))

    def apply_defenses(self, features: Floats) -> tuple[Floats, Backward]:
        """Return the defended features, with one flat row for each sample, and their backward function."""
        flat_features = _flatten(features)
        if self._pipeline.defenses:
            tensors.check_values(flat_features)
        return self._pipeline.apply(flat_features, self._random_source)

    def prepare_call(self, features: Floats, options: CallOptions) -> TailCall:
        """Defend and encode `features`, without sending them."""
        tensors.check_shape(features.shape, self.model_info.feature_shape, self.model_info.max_batch)
        defended_features, defenses_backward = self.apply_defenses(features)
        codec = self.codecs.training if options.requires_grad else self.codecs.prediction
        uplink_drops = self._sample_drops(options.drop_rates or [self.channel.loss_rate], options.seed, _UPLINK)
        downlink_drops = self._sample_drops([self.channel.loss_rate], options.seed, _DOWNLINK)
        return TailCall(
            features=tensors.pack(defended_features.reshape(features.shape), codec, uplink_drops),
            codec=codec,
            uplink_drops=uplink_drops,
            gradient_format=GradientFormat(len(features), self.codecs.gradient, downlink_drops),
            defenses_backward=defenses_backward,
            metrics=options.metrics,
        )

    @cached_property
    def _pipeline(self) -> DefensePipeline:
        return self.channel.create_pipeline(self.clip_norm)

    @cached_property
    def _random_source(self) -> RandomSource:
        if not self.channel.is_randomized:
            return create_keyed_prf(b"")  # never called, so a device without noise needs no key file
        return create_keyed_prf(load_or_create_noise_key() + self.nonce.encode())

    def _sample_drops(self, rates: Sequence[float], seed: Seed, direction: int) -> tuple[DropPattern, ...]:
        if not any(rates):
            return ()
        pattern_seed = int(np.random.SeedSequence(seed).generate_state(2, np.uint64)[direction])
        packet_count = 0
        if self.channel.packets or self.channel.burst:
            element_count = math.prod(self.model_info.feature_shape)
            packet_count = compute_packet_count(element_count, self.codecs.prediction.bits_per_element)
        return (DropPattern(tuple(rates), pattern_seed, self.channel.rescale, packet_count, self.channel.burst),)


def _flatten(batch: Floats) -> Floats:
    return batch.reshape(len(batch), -1)


def _validate_labels(labels: Indices) -> None:
    if labels.ndim != 1 or labels.dtype.kind not in "iu":
        raise InputError(f"labels must be a vector of class indices, got {labels.dtype} of shape {labels.shape}.")
    if (labels < 0).any():
        raise InputError(f"labels must be class indices from 0, got {labels.min()}.")
