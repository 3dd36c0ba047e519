"""The adapter: a small trainable module between the head and the tail."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn import functional as F

from salt_client.nn.limits import MAX_ADAPTER_DEPTH
from salt_common.errors import InputError
from salt_common.utils.validation import check_range


class Adapter(nn.Module, ABC):
    """A convolutional network whose output has the shape of its input. Subclasses define how the two are combined.

    Args:
        feature_shape: The shape of one sample: (channels, height, width) for a map, or (count, channels) for tokens.
        body: "paper" is `depth` blocks of 3×3 convolution, batch norm and ReLU, and then a 1×1 convolution, all with
            the features' channel count. "slim" is the same with `width` channels and no batch norm.
        depth: The number of blocks.
        width: The number of hidden channels of the "slim" body.
        scale: The features' typical magnitude. The input is divided by it, so that one learning rate suits every model.
        rectify: Whether to end in a ReLU, for a head that does. The codec compresses the resulting zeros.

    Attributes:
        architecture: The keyword arguments with which `build_adapter` builds the same module. They are stored keys.

    Raises:
        InputError: `feature_shape`, `body` or `depth` is invalid.
    """

    form: ClassVar[str]

    def __init__(
        self,
        feature_shape: Sequence[int],
        *,
        body: str = "slim",
        depth: int = 2,
        width: int = 128,
        scale: float = 1.0,
        rectify: bool = False,
    ) -> None:
        super().__init__()
        if len(feature_shape) not in (2, 3):
            raise InputError(f"feature_shape must have 2 or 3 dimensions, got {tuple(feature_shape)}.")
        if body not in ("slim", "paper"):
            raise InputError(f"body must be one of slim, paper, got {body!r}.")
        check_range("depth", depth, 1, MAX_ADAPTER_DEPTH)
        self.architecture: dict[str, Any] = {
            "form": self.form,
            "body": body,
            "depth": depth,
            "width": width,
            "scale": scale,
            "rectify": rectify,
        }
        self._scale = scale
        self._has_output_relu = rectify
        self._has_tokens = len(feature_shape) == 2
        channel_count = feature_shape[1] if self._has_tokens else feature_shape[0]
        kernel_size = (3, 1) if self._has_tokens else (3, 3)
        if body == "paper":
            self.body = _build_paper_body(channel_count, kernel_size, depth)
        else:
            self.body = _build_slim_body(channel_count, kernel_size, depth, width)
        if body == "slim" and self.form == "residual":
            nn.init.zeros_(self.body[-1].get_parameter("weight"))  # so that it starts as the identity

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        """Return the adapted features."""
        maps = features.transpose(1, 2).unsqueeze(3) if self._has_tokens else features
        body_output = self.body(maps * (1 / self._scale))
        if self._has_tokens:
            body_output = body_output.squeeze(3).transpose(1, 2)
        output = self._combine_outputs(features, body_output)
        return output.relu() if self._has_output_relu else output

    def get_numpy_state(self) -> dict[str, NDArray]:
        """Return the state dictionary as NumPy arrays, which share memory with parameters on the CPU."""
        return {name: tensor.cpu().numpy() for name, tensor in self.state_dict().items()}

    @abstractmethod
    def _combine_outputs(self, features: torch.Tensor, body_output: torch.Tensor) -> torch.Tensor:
        """Return the adapter's output, before the ReLU. `body_output` is in units of `scale`."""


class ResidualAdapter(Adapter):
    """Computes z + S(z), for features z and the body S. `Adapter` describes the arguments."""

    form = "residual"

    def _combine_outputs(self, features: torch.Tensor, body_output: torch.Tensor) -> torch.Tensor:
        return torch.add(features, body_output, alpha=self._scale)


class InsertionAdapter(Adapter):
    """Computes S(z), for features z and the body S. `Adapter` describes the arguments."""

    form = "insertion"

    def _combine_outputs(self, features: torch.Tensor, body_output: torch.Tensor) -> torch.Tensor:
        return body_output * self._scale


_ADAPTER_CLASSES: dict[str, type[Adapter]] = {"residual": ResidualAdapter, "insertion": InsertionAdapter}


def build_adapter(feature_shape: Sequence[int], *, form: str, **options: Any) -> Adapter:
    """Return a new adapter of the class that `form` names. `options` are the keyword arguments of `Adapter`."""
    if form not in _ADAPTER_CLASSES:
        raise InputError(f"form must be one of {', '.join(_ADAPTER_CLASSES)}, got {form!r}.")
    return _ADAPTER_CLASSES[form](feature_shape, **options)


def restore_adapter(
    feature_shape: Sequence[int], architecture: Mapping[str, Any], weights: Mapping[str, NDArray]
) -> Adapter:
    """Return the adapter that has `architecture` and `weights`, in evaluation mode."""
    adapter = build_adapter(feature_shape, **architecture)
    adapter.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
    # The memory format must be training's: it determines the output's last bits, from which the noise is derived.
    return adapter.to(memory_format=torch.channels_last).eval()


class _SingleValueBatchNorm(nn.BatchNorm2d):
    """Uses the running statistics for a batch with one value per channel, whose variance is undefined."""

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        if self.training and features.numel() == self.num_features:
            return F.batch_norm(features, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        return super().forward(features)


def _build_paper_body(channel_count: int, kernel_size: tuple[int, int], depth: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for _ in range(depth):
        convolution = _build_convolution(channel_count, channel_count, kernel_size)
        layers += [convolution, _SingleValueBatchNorm(channel_count), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, _build_convolution(channel_count, channel_count))


def _build_slim_body(channel_count: int, kernel_size: tuple[int, int], depth: int, width: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for index in range(depth):
        layers += [_build_convolution(width if index else channel_count, width, kernel_size), nn.ReLU(inplace=True)]
    layers.append(_build_convolution(width, channel_count))
    for layer in layers:
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
            nn.init.zeros_(layer.get_parameter("bias"))
    return nn.Sequential(*layers)


def _build_convolution(in_channels: int, out_channels: int, kernel_size: tuple[int, int] = (1, 1)) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, kernel_size, padding=(kernel_size[0] // 2, kernel_size[1] // 2))
