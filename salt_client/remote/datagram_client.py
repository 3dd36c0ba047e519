"""The tail over QUIC datagrams, for prediction only."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn

from salt_client.remote.backend import CallOptions, TailBackend
from salt_client.remote.tail_client import TailClient
from salt_client.remote.transform_client import TransformTailClient
from salt_common.errors import InputError
from salt_common.utils.typing import Floats

if TYPE_CHECKING:  # aioquic is slow to import, and only a connection with datagrams needs it
    from salt_client.transport.quic import QuicTransport


@dataclass(frozen=True)
class DatagramTailClient(TailBackend[float]):
    """Sends one sample at a time. Its drops are the network's, and its handle is the fraction that was received.

    A transform's coefficients are repeated until all have arrived, so their fraction is 1.

    Attributes:
        tail_client: Supplies the transform, the defenses, the codec and the rescaling setting.
        transport: The QUIC connection to the same server.
    """

    tail_client: TailClient
    transport: "QuicTransport"

    prediction_concurrency = 1

    def forward(self, features: Floats, options: CallOptions) -> tuple[Floats, float]:
        if len(features) != 1:
            raise InputError(f"The batch size must be 1 with datagrams, got {len(features)}.")
        client = self.tail_client
        if isinstance(client, TransformTailClient) and client.sends_coefficients:
            transform = client.transform
            logits = self.transport.predict_coefficients(
                transform.encode(features),
                transform.codec,
                transform.decoder,
                client.model_info.fingerprint,
                options.metrics,
            )
            return logits, 1.0
        defended_features, _ = client.apply_defenses(features)
        return self.transport.predict(
            defended_features, client.codecs.prediction, options.metrics, client.channel.rescale
        )

    def backward(self, handle: float, grad_output: Floats) -> NoReturn:
        raise InputError("Datagrams carry no gradients. Use model.tail, which always sends by gRPC.")

    def get_received_fraction(self, handle: float) -> float:
        return handle
