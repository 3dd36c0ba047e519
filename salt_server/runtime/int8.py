"""Convolutions and linear layers in 8-bit integers, for x86 CPUs. They take and return float32, and have no gradient.

Each sample, or each token, is quantized to its own range. So no calibration data are needed, nothing is clipped, and
a sample's result does not depend on the rest of its batch.
"""

import torch
from torch import nn

_MAX_WEIGHT_CODE = 127
# AVX2 adds pairs of products in 16 bits, with saturation, so one factor must have 7 bits. Inputs lose less by it.
_MAX_INPUT_CODE = 127
_SIGNED_ZERO_POINT = 64
# A float32 at this offset has a resolution of 1. Adding it rounds a value, and leaves the result in the lowest byte.
_ROUNDING_OFFSET = float(1 << 23)
_MIN_MAGNITUDE = 1e-20
# With fewer multiply-adds, for a sample or for each of its values, quantizing takes longer than the arithmetic saves.
_MIN_MACS_PER_SAMPLE = 2_000_000
_MIN_MACS_PER_VALUE = 48


def is_worth_quantizing(layer: nn.Conv2d | nn.Linear, input_shape: torch.Size, output_shape: torch.Size) -> bool:
    """Return whether `layer` is faster in int8. A linear layer on one vector, such as the classifier, is left exact."""
    input_size = input_shape[1:].numel()
    output_size = output_shape[1:].numel()
    min_macs = max(_MIN_MACS_PER_SAMPLE, _MIN_MACS_PER_VALUE * (input_size + output_size))
    return len(input_shape) > 2 and output_size * layer.weight[0].numel() >= min_macs


def has_int8_layers(network: nn.Module) -> bool:
    """Return whether any layer of `network` computes in int8."""
    return any(isinstance(module, _Int8Layer) for module in network.modules())


def _round_weight(weight: torch.Tensor) -> torch.Tensor:
    """Round each kernel so that its sum is kept. Adjacent pixels are correlated, so the errors then mostly cancel."""
    sums = weight.reshape(*weight.shape[:2], -1).cumsum(2).round()
    codes = sums.diff(dim=2, prepend=torch.zeros_like(sums[..., :1]))
    return codes.clamp(-_MAX_WEIGHT_CODE, _MAX_WEIGHT_CODE).to(torch.int8).reshape(weight.shape).contiguous()


class _Int8Layer(nn.Module):
    def __init__(self, layer: nn.Conv2d | nn.Linear, is_input_nonnegative: bool) -> None:
        super().__init__()
        weight = layer.weight.detach()
        self._zero_point = 0 if is_input_nonnegative else _SIGNED_ZERO_POINT
        self._offset = torch.tensor(_ROUNDING_OFFSET + self._zero_point)
        self._max_code = float(_MAX_INPUT_CODE - self._zero_point)
        scales = weight.flatten(1).abs().amax(1).clamp(min=_MIN_MAGNITUDE) / _MAX_WEIGHT_CODE
        self._weight = _round_weight(weight / scales.view(-1, *[1] * (weight.ndim - 1)))
        self._scales = scales / self._max_code
        self._weight_zero_points = torch.zeros(len(weight), dtype=torch.int64)
        self._bias = torch.zeros(len(weight)) if layer.bias is None else layer.bias.detach()

    def _quantize(self, x: torch.Tensor, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the codes of `x`, and the largest magnitude of each of its `rows`, which broadcasts to `x`."""
        magnitudes = rows.amax(1)
        if self._zero_point:
            magnitudes = torch.maximum(magnitudes, rows.amin(1).neg_())
        magnitudes = magnitudes.clamp_(min=_MIN_MAGNITUDE).view(-1, *[1] * (x.ndim - 1))
        rounded = torch.addcmul(self._offset, x, magnitudes.reciprocal(), value=self._max_code)
        return rounded.view(torch.int32).to(torch.uint8), magnitudes


class Int8Conv(_Int8Layer):
    """Approximates `conv`, whose typical input has `input_shape`."""

    def __init__(self, conv: nn.Conv2d, input_shape: torch.Size, is_input_nonnegative: bool) -> None:
        super().__init__(conv, is_input_nonnegative)
        self._geometry = (conv.stride, conv.padding, conv.dilation, conv.groups)
        self._bias = self._bias.view(1, -1, 1, 1)
        self._weight = torch.ops.onednn.qconv_prepack(
            self._weight, self._scales, 1.0, self._zero_point, *self._geometry, [1, *input_shape[1:]]
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        codes, magnitudes = self._quantize(x, x.permute(0, 2, 3, 1).flatten(1))
        weight = (self._weight, self._scales, self._weight_zero_points)
        output = torch.ops.onednn.qconv2d_pointwise.default(
            codes, 1.0, self._zero_point, *weight, None, *self._geometry, 1.0, 0, torch.float32, "none", [], ""
        )
        return torch.addcmul(self._bias, output, magnitudes, out=output)


class Int8Linear(_Int8Layer):
    """Approximates `linear`, whose typical input has `input_shape`."""

    def __init__(self, linear: nn.Linear, input_shape: torch.Size, is_input_nonnegative: bool) -> None:
        super().__init__(linear, is_input_nonnegative)
        self._weight = torch.ops.onednn.qlinear_prepack(self._weight, [input_shape[1:-1].numel(), input_shape[-1]])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.flatten(0, -2)
        codes, magnitudes = self._quantize(rows, rows)
        weight = (self._weight, self._scales, self._weight_zero_points)
        output = torch.ops.onednn.qlinear_pointwise.default(
            codes, 1.0, self._zero_point, *weight, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return torch.addcmul(self._bias, output, magnitudes, out=output).unflatten(0, x.shape[:-1])
