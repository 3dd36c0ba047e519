"""A transform that computes with torch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch

from salt_client.remote.transform import Transform
from salt_common.codecs.transform import Encoder
from salt_common.utils.typing import Floats


@dataclass(frozen=True)
class TorchTransform(Transform):
    """Encodes on `device`. NumPy's BLAS has a thread pool of its own, which would compete with training's."""

    device: torch.device

    def encode(self, features: Floats) -> Floats:
        return self._torch_encoder.encode(self._to_tensor(features)).contiguous().cpu().numpy()

    def backward(self, coefficient_gradient: Floats) -> Floats:
        return self._torch_encoder.backward(self._to_tensor(coefficient_gradient)).cpu().numpy()

    @cached_property
    def _torch_encoder(self) -> Encoder:
        return self.encoder.map_arrays(self._to_tensor)

    def _to_tensor(self, array: Floats) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device)


def create_reconstruction_function(
    transform: Transform | None, device: torch.device, *, rounding: bool = False
) -> Callable[[torch.Tensor], torch.Tensor]:
    """Return a differentiable `transform.reconstruct`, or the identity if `transform` is None.

    Args:
        transform: The transform.
        device: The device of the features.
        rounding: Whether to round the coefficients. The gradient passes straight through that.
    """
    if transform is None:
        return lambda features: features
    encoder = transform.encoder.map_arrays(lambda array: torch.from_numpy(array).to(device))
    decoder = transform.decoder.map_arrays(lambda array: torch.from_numpy(array).to(device))

    def reconstruct_features(features: torch.Tensor) -> torch.Tensor:
        coefficients = encoder.encode(features.float())
        if rounding:
            coefficients = coefficients + (coefficients.round() - coefficients).detach()
        return decoder.decode(coefficients)

    return reconstruct_features
