"""Both halves of a fitted transform, as a device holds them."""

from dataclasses import dataclass
from typing import ClassVar

from salt_common.codecs.base import Codec
from salt_common.codecs.rice import round_to_levels
from salt_common.codecs.transform import Decoder, Encoder
from salt_common.errors import InputError
from salt_common.utils.typing import Floats


@dataclass(frozen=True)
class Transform:
    """Maps features to the coefficients that are transmitted in their place.

    Attributes:
        encoder: The half that stays on the device.
        decoder: The half that is uploaded to the server.
        is_redundant: Whether the coefficients tolerate simulated drops.
        codec: The wire format of the coefficients.

    Raises:
        InputError: The halves have different shapes.
    """

    encoder: Encoder
    decoder: Decoder
    is_redundant: bool
    codec: ClassVar[Codec] = Codec("rice")

    def __post_init__(self) -> None:
        if self.encoder.latent_shape != self.decoder.latent_shape:
            raise InputError(
                f"the encoder's latent shape {self.encoder.latent_shape} is not the decoder's, "
                f"{self.decoder.latent_shape}"
            )

    def encode(self, features: Floats) -> Floats:
        """Return the unrounded coefficients of a batch of features."""
        return self.encoder.encode(features)

    def backward(self, coefficient_gradient: Floats) -> Floats:
        """Return the gradient of the features, given that of their coefficients. Rounding counts as the identity."""
        return self.encoder.backward(coefficient_gradient)

    def reconstruct(self, features: Floats) -> Floats:
        """Return what the server decodes from the coefficients of `features`."""
        return self.decoder.decode(round_to_levels(self.encode(features)))
