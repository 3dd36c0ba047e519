"""The integer codecs. Each sample has its own affine quantizer: value = (code - zero_point) * step.

A sample's dequantized values do not depend on the other samples in its batch. Above one bit, zero is exact.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from salt_common.codecs.base import FeatureCodec, register_codec
from salt_common.codecs.bit_packing import pack_codes, unpack_codes
from salt_common.utils.typing import Floats

_MIN_STEP = float(np.float32(1e-30))
_IDENTITY_PARAMS = np.array([[1, 0]], np.float32)


@dataclass(frozen=True)
class QuantizedBatch:
    """A decoded batch whose dequantization is deferred, so that queued predictions are dequantized together.

    Args:
        codes: int8 or float32 codes, with the batch dimension first.
        quantization_params: Each sample's step and zero point, with shape (N, 2).
    """

    codes: NDArray
    quantization_params: Floats

    @classmethod
    def wrap(cls, batch: "Floats | QuantizedBatch") -> "QuantizedBatch":
        """Give a float array identity parameters. A QuantizedBatch is returned unchanged."""
        if isinstance(batch, QuantizedBatch):
            return batch
        return cls(batch, _IDENTITY_PARAMS.repeat(len(batch), axis=0))

    @classmethod
    def concatenate(cls, batches: Sequence["QuantizedBatch"]) -> "QuantizedBatch":
        """Join `batches` along the batch dimension. They may come from different codecs."""
        codes = np.concatenate([batch.codes for batch in batches])
        return cls(codes, np.concatenate([batch.quantization_params for batch in batches]))

    def to_floats(self) -> Floats:
        """Return the dequantized values in a new array."""
        return dequantize(self.codes, self.quantization_params)

    def __len__(self) -> int:
        return len(self.codes)


def dequantize(codes: NDArray, quantization_params: Floats) -> Floats:
    """Return the float32 values of `codes`, given each sample's step and zero point."""
    values = codes.reshape(len(codes), -1) - quantization_params[:, 1:]
    values *= quantization_params[:, :1]
    return values.reshape(codes.shape)


class _IntegerCodec(FeatureCodec):
    """Serializes codes by bit packing."""

    has_quantization_params = True

    def encode(self, values: NDArray) -> bytes:
        return pack_codes(values.ravel(), self.bits_per_element)

    def decode(self, payload: bytes, shape: tuple[int, int]) -> NDArray:
        codes = unpack_codes(np.frombuffer(payload, np.uint8), self.bits_per_element, shape[0] * shape[1])
        return codes.view(np.int8).reshape(shape)


@register_codec("int8")
class Int8Codec(_IntegerCodec):
    """Signed 8-bit codes that span each sample's range, so nothing is clipped.

    The payload has two planes, all low nibbles and then all high nibbles, which an entropy coder compresses better.
    """

    bits_per_element = 8

    def quantize(self, samples: Floats) -> tuple[NDArray, Floats]:
        low, high = _compute_range(samples)
        step = np.maximum(np.maximum(high, -low) / 120, _compute_min_step(samples, self.spec.coarseness))
        # Nothing is clipped, so the whole batch can use one zero point and the entropy coder sees one alphabet.
        # It puts the common values in 0..15, so most high nibbles are 0.
        zero_point = np.ones_like(step) * np.round(-low / step).clip(max=7).max()
        return _add_zero_point(_round_to_steps(samples, step), zero_point), np.stack([step, zero_point], axis=1)

    def encode(self, values: NDArray) -> bytes:
        codes = values.ravel()
        return pack_codes(codes & 15, 4) + pack_codes(codes >> 4, 4)

    def decode(self, payload: bytes, shape: tuple[int, int]) -> NDArray:
        low_plane, high_plane = np.frombuffer(payload, np.uint8).reshape(2, -1)
        code_count = shape[0] * shape[1]
        codes = unpack_codes(low_plane, 4, code_count) | unpack_codes(high_plane, 4, code_count) * np.uint8(16)
        return codes.view(np.int8).reshape(shape)

    def get_payload_size(self, element_count: int) -> int:
        return element_count + element_count % 2  # each plane is padded to whole bytes


class _ClippingCodec(_IntegerCodec):
    """Unsigned codes with so few levels that clipping rare large values is better than widening the step to them."""

    max_step_to_rms_ratio: ClassVar[float]

    def quantize(self, samples: Floats) -> tuple[NDArray, Floats]:
        max_code = 2**self.bits_per_element - 1
        low, high = _compute_range(samples)
        rms = np.sqrt(np.einsum("ij,ij->i", samples, samples) / samples.shape[1])
        step = np.minimum((high - low) / max_code, self.max_step_to_rms_ratio * rms)
        step = np.maximum(step, _compute_min_step(samples, self.spec.coarseness))
        zero_point = np.round(max_code * -low / (high - low).clip(min=_MIN_STEP))
        levels = _round_to_steps(samples, step)
        np.clip(levels, -zero_point[:, None], max_code - zero_point[:, None], out=levels)
        return _add_zero_point(levels, zero_point), np.stack([step, zero_point], axis=1)


@register_codec("int4")
class Int4Codec(_ClippingCodec):
    """Unsigned 4-bit codes."""

    bits_per_element = 4
    max_step_to_rms_ratio = 0.6


@register_codec("int2")
class Int2Codec(_ClippingCodec):
    """Unsigned 2-bit codes."""

    bits_per_element = 2
    max_step_to_rms_ratio = 1.2


@register_codec("int1")
class Int1Codec(_IntegerCodec):
    """Replaces each value by the mean of the values on its side of the sample's mean. For gradients, that is a sign."""

    bits_per_element = 1

    def quantize(self, samples: Floats) -> tuple[NDArray, Floats]:
        sample_size = samples.shape[1]
        mean = samples.mean(1)
        centered = samples - mean[:, None]
        codes = (centered > 0).view(np.uint8)
        upper_count = codes.sum(1, dtype=np.int32).astype(np.float64)
        upper_fraction = upper_count.clip(0.5, sample_size - 0.5) / sample_size
        step = np.abs(centered, out=centered).mean(1) / (2 * upper_fraction * (1 - upper_fraction))
        step = np.maximum(step, (1e-6 * np.abs(mean)).clip(min=_MIN_STEP))
        zero_point = np.where(step > _MIN_STEP, upper_fraction - mean / step, 0)
        return codes, np.stack([step, zero_point], axis=1).astype(np.float32)


def _compute_range(samples: Floats) -> tuple[Floats, Floats]:
    """Return each sample's minimum and maximum, extended to include zero."""
    return np.amin(samples, 1).clip(max=0), np.amax(samples, 1).clip(min=0)


def _compute_min_step(samples: Floats, coarseness: float) -> Floats:
    return (coarseness * np.abs(samples).mean(1)).clip(min=_MIN_STEP)


def _round_to_steps(samples: Floats, step: Floats) -> Floats:
    levels = samples * (1 / step)[:, None]
    return np.round(levels, out=levels)


def _add_zero_point(levels: Floats, zero_point: Floats) -> NDArray[np.uint8]:
    codes = levels.astype(np.int8)
    codes += zero_point.astype(np.int8)[:, None]
    return codes.view(np.uint8)
