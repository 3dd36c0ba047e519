"""Inversion of the bytes of prediction requests, and of the uploaded decoder.

The other attacks simulate what the server receives. This one serializes it with the client that predictions use, and
parses it as a server does, so it also covers the codec and anything that a simulation omits. Nothing is sent.
"""

from collections.abc import Callable

import numpy as np

from salt_client.auditing.attacks.base import Attack, register_attack
from salt_client.auditing.context import AttackContext
from salt_client.auditing.metrics import ReconstructionMetrics
from salt_client.nn.feature_maps import convert_to_maps
from salt_client.remote.backend import CallOptions
from salt_client.remote.tail_client import TailClient
from salt_client.remote.transform_client import TransformTailClient
from salt_common.codecs.transform import Decoder
from salt_common.data.dataset import map_in_batches
from salt_common.protocol import tensors
from salt_common.utils.typing import Floats, Indices

_BATCH_SIZE = 32
_DEVIATION_FLOOR = 0.05  # relative to the mean deviation of the components


@register_attack("wire")
class WireInversion(Attack):
    """Trains on one recorded request for each auxiliary image.

    With a transform, it sees both the decoded features and the whitened coefficients. Decoding alone would bury the
    components of low variance, which a network is then slow to learn from.
    """

    title = "decoder of the recorded bytes and the uploaded decoder"

    def run(self, context: AttackContext) -> ReconstructionMetrics:
        received, decoder = _record_requests(context)
        if decoder:
            expand = _create_coefficient_expansion(received[context.task.auxiliary_indices], decoder, context)
        else:
            expand = _create_map_conversion(context)
        return context.task.invert(lambda indices: expand(received[indices]))


def _record_requests(context: AttackContext) -> tuple[Floats, Decoder | None]:
    """Return what a server parses from each image's request, and the decoder if that is a set of coefficients."""
    client = context.predictor.tail_client
    transform = client.transform if isinstance(client, TransformTailClient) else None
    sends_coefficients = isinstance(client, TransformTailClient) and client.sends_coefficients

    def record_batch(indices: Indices) -> Floats:
        features = context.predictor.adapt(context.head_features[indices])
        if isinstance(client, TransformTailClient) and sends_coefficients:
            return _serialize_and_parse(client.latent_client, client.transform.encode(features))
        received = _serialize_and_parse(client, features)
        # The server has no decoder then, but can estimate its range from the covariance of the traffic.
        return transform.decoder.backward(received) if transform else received

    batch_size = min(_BATCH_SIZE, client.model_info.max_batch)
    received = map_in_batches(record_batch, np.arange(len(context.head_features)), batch_size)
    if transform is None:
        return received, None
    return received, Decoder.from_bytes(transform.decoder.to_bytes(), client.model_info.feature_shape)


def _serialize_and_parse(client: TailClient, batch: Floats) -> Floats:
    message = client.prepare_call(batch, CallOptions(seed=0)).features
    return tensors.unpack(type(message).FromString(message.SerializeToString()), batch.shape[1:], len(batch))


def _create_map_conversion(context: AttackContext) -> Callable[[Floats], Floats]:
    return lambda features: convert_to_maps(features, context.adapted.image_size)


def _create_coefficient_expansion(
    sample: Floats, decoder: Decoder, context: AttackContext
) -> Callable[[Floats], Floats]:
    """Return a function from coefficients to the maps of their decoding and of their whitened decoding."""
    mean = sample.mean(axis=(0, 2))[:, None]
    deviations = sample.std(axis=(0, 2))[:, None]
    deviations += _DEVIATION_FLOOR * deviations.mean() + 1e-12

    def decode_both(coefficients: Floats) -> list[Floats]:
        centered = coefficients - mean
        origin = decoder.decode(np.zeros_like(centered[:1]))
        return [decoder.decode(values) - origin for values in (centered, centered / deviations)]

    scales = [float(features.std()) or 1.0 for features in decode_both(sample[:_BATCH_SIZE])]
    convert = _create_map_conversion(context)

    def expand_coefficients(coefficients: Floats) -> Floats:
        pairs = zip(decode_both(coefficients), scales, strict=True)
        return np.concatenate([convert(features / scale) for features, scale in pairs], axis=1)

    return expand_coefficients
