"""The tail over gRPC, for features that pass a transform."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from salt_client.defenses.base import Backward
from salt_client.remote.backend import CallOptions
from salt_client.remote.tail_client import TailCall, TailClient
from salt_client.remote.transform import Transform
from salt_common.protocol import tensors
from salt_common.utils.typing import Floats, Indices


@dataclass(frozen=True, kw_only=True)
class TransformTailClient(TailClient):
    """Sends a transform's coefficients, and receives their gradient. Create it with `attach_transform`.

    Attributes:
        transform: The transform.
        rate_weight: The weight of the rate term, whose gradient `backward` adds to the loss's.
    """

    transform: Transform
    rate_weight: float = 0.0

    @property
    def sends_coefficients(self) -> bool:
        """Whether the server decodes the coefficients. Otherwise the device does, and sends the result as features.

        Simulated drops need redundant coefficients, and a defended channel must not reveal a decoder that was fitted
        to clean features.
        """
        tolerates_drops = self.transform.is_redundant or not self.channel.loss_rate
        return self.model_info.accepts_decoders and tolerates_drops and not self.channel.is_defended

    @cached_property
    def latent_client(self) -> TailClient:
        """The client whose features are the coefficients."""
        codecs = replace(self.codecs, training=self.transform.codec, prediction=self.transform.codec)
        transport = self.transport.with_decoder(self.transform.decoder)
        return TailClient(transport, self.channel, codecs, verifier=self.verifier)

    def forward(self, features: Floats, options: CallOptions) -> tuple[Floats, TailCall]:
        if not self.sends_coefficients:
            return super().forward(features, options)
        with options.metrics.time_stage("codec"):
            tensors.check_shape(features.shape, self.model_info.feature_shape, self.model_info.max_batch)
            coefficients = self.transform.encode(features)
        logits, call = self.latent_client.forward(coefficients, options)
        if self.rate_weight:
            call.defenses_backward = lambda gradient: gradient + self.rate_weight * _compute_rate_gradient(coefficients)
        return logits, call

    def backward(self, handle: TailCall, grad_output: Floats) -> Floats:
        if self.sends_coefficients:
            gradient = self.latent_client.backward(handle, grad_output)
        else:
            gradient = self.transform.decoder.backward(super().backward(handle, grad_output))
        with handle.metrics.time_stage("codec"):
            return self.transform.backward(gradient)

    def compute_loss_gradient(self, features: Floats, labels: Indices, options: CallOptions) -> None:
        return None

    def simulate_upload(self, features: Floats, options: CallOptions) -> Floats:
        if not self.sends_coefficients:
            return super().simulate_upload(features, options)
        return self.transform.decoder.decode(
            self.latent_client.simulate_upload(self.transform.encode(features), options)
        )

    def apply_defenses(self, features: Floats) -> tuple[Floats, Backward]:
        return super().apply_defenses(self.transform.reconstruct(features))

    def measure_request_sizes(self, features: Floats) -> list[int]:
        if self.sends_coefficients:
            return self.latent_client.measure_request_sizes(self.transform.encode(features))
        return super().measure_request_sizes(features)


def attach_transform(tail_client: TailClient, transform: Transform | None, rate_weight: float = 0.0) -> TailClient:
    """Return a client with the settings of `tail_client`, and with `transform` in place of any that it has."""
    settings = {name: getattr(tail_client, name) for name in TailClient.__dataclass_fields__}
    if transform is None:
        return TailClient(**settings)
    return TransformTailClient(**settings, transform=transform, rate_weight=rate_weight)


def _compute_rate_gradient(coefficients: Floats) -> Floats:
    """Return the flat gradient of the batch's mean of log(1 + Σ log(1 + |y|)), for each sample's coefficients y.

    The sum is about proportional to a sample's coded size. Its logarithm lets one weight suit every size.
    """
    samples = coefficients.reshape(len(coefficients), -1)
    magnitudes = np.abs(samples)
    sizes = 1 + np.log1p(magnitudes).sum(axis=1, keepdims=True)
    return np.sign(samples) / ((1 + magnitudes) * sizes * len(samples))
