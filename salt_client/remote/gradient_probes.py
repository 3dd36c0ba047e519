"""Sends the calls with which a `GradientVerifier` checks a training step.

A probe is computed only from what the server has already received, so it needs no defense.
"""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from salt_client.defenses.gradient_verification import GradientVerifier
from salt_client.transport.grpc import GradientFormat, GrpcTransport, WireTensor
from salt_common.channel.drop_pattern import DropPattern, compute_mask_and_scale
from salt_common.codecs.base import Codec
from salt_common.data.dataset import map_in_batches, split_into_batches
from salt_common.errors import GraphNotFoundError
from salt_common.protocol import tensors
from salt_common.utils.metrics import CallMetrics
from salt_common.utils.typing import Floats

_FEATURE_CODEC = Codec("fp32", "zstd")
_GRADIENT_CODEC = Codec("fp32")


def request_gradient(
    transport: GrpcTransport,
    features: WireTensor,
    graph_id: bytes,
    logits_gradient: WireTensor,
    gradient_format: GradientFormat,
    metrics: CallMetrics,
) -> tuple[Floats, bool]:
    """Return the gradient of `features`, and whether the server still had their graph. If not, they are sent again."""
    send = partial(transport.backward, gradient_format, metrics, logits_gradient=logits_gradient)
    try:
        return send(graph_id=graph_id)[1], True
    except GraphNotFoundError:
        return send(features=features)[1], False


@dataclass(frozen=True)
class ProbedTail:
    """Implements `ExactTail` over `transport`, and adds the cost to the counters of `verifier`."""

    transport: GrpcTransport
    verifier: GradientVerifier

    def compute_logits(self, features: Floats, *, keep_graph: bool) -> Floats:
        """Return the logits of flat `features`."""

        def compute_batch(batch: Floats) -> Floats:
            return self._forward(self._pack_features(batch), keep_graph)[0]

        return map_in_batches(compute_batch, features, self.transport.model_info.max_batch)

    def compute_gradient(self, features: Floats, grad_output: Floats) -> tuple[Floats, Floats]:
        """Return the logits of flat `features`, and their flat gradient."""
        results = [
            self.send_step(
                self._pack_features(features[rows]),
                tensors.pack(grad_output[rows], _GRADIENT_CODEC),
                GradientFormat(len(rows), _GRADIENT_CODEC, ()),
            )[:2]
            for rows in split_into_batches(np.arange(len(features)), self.transport.model_info.max_batch)
        ]
        logits, gradients = map(np.concatenate, zip(*results, strict=True))
        return logits, gradients

    def send_step(
        self, features: WireTensor, logits_gradient: WireTensor, gradient_format: GradientFormat
    ) -> tuple[Floats, Floats, bool]:
        """Return the logits, the flat gradient, and whether both are from the same forward pass."""
        logits, graph_id = self._forward(features, keep_graph=True)
        gradient, is_same_pass = request_gradient(
            self.transport, features, graph_id, logits_gradient, gradient_format, self.verifier.metrics
        )
        self.verifier.gradient_sample_count += len(gradient)
        return logits, gradient.reshape(len(gradient), -1), is_same_pass

    def _forward(self, features: WireTensor, keep_graph: bool) -> tuple[Floats, bytes]:
        return self.transport.forward(features, self.verifier.metrics, keep_graph=keep_graph, deterministic=True)

    def _pack_features(self, features: Floats) -> WireTensor:
        return tensors.pack(features.reshape(-1, *self.transport.model_info.feature_shape), _FEATURE_CODEC)


@dataclass(frozen=True)
class RecordedCall:
    """Implements `TrainingCall` from the messages of a step. `TailCall` describes the other attributes."""

    tail: ProbedTail
    features: WireTensor
    codec: Codec
    uplink_drops: tuple[DropPattern, ...]
    logits: Floats | None
    logits_gradient: WireTensor
    gradient_format: GradientFormat

    @property
    def gradient_codec(self) -> Codec:
        """The codec in which the gradient was requested."""
        return self.gradient_format.codec

    @property
    def is_exact(self) -> bool:
        """Whether the features were lossless."""
        return self.codec.exact

    @cached_property
    def grad_output(self) -> Floats:
        """The gradient of the logits, as the server decoded it."""
        return tensors.unpack(self.logits_gradient, self.logits_gradient.shape[1:], self.gradient_format.batch_size)

    def decode_sample(self, index: int) -> tuple[Floats, Floats]:
        """Return one flat sample as the server decoded it, and the factors that drops apply to its gradient."""
        batch_size = self.gradient_format.batch_size
        features = tensors.unpack(self.features, self.features.shape[1:], batch_size).reshape(batch_size, -1)
        mask, scales = compute_mask_and_scale([*self.uplink_drops, *self.gradient_format.drops], features.shape)
        return features[index].copy(), mask[index] * scales[index]

    def replay(self, signs: Floats) -> tuple[Floats | None, Floats]:
        """Send the same features with `signs * grad_output`. Return the logits of that gradient's pass, and it."""
        logits_gradient = tensors.pack(signs * self.grad_output, self.codec.for_logits)
        logits, gradient, is_same_pass = self.tail.send_step(self.features, logits_gradient, self.gradient_format)
        return logits if is_same_pass else None, gradient
