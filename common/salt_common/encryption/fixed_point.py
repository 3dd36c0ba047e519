"""The fixed-point form of an affine map, which CKKS and secret sharing both evaluate.

The bias is the weight of one more input, which is constant. The device scales its inputs to a norm of 1, and the server
scales its weights to row norms of at most 1. Each output is then in [-1, 1], so no features can overflow it.
"""

import hashlib
import math
import struct
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from salt_common.limits import MAX_AFFINE_FEATURES, MAX_AFFINE_WEIGHTS
from salt_common.utils.typing import Floats
from salt_common.utils.validation import check_range

WEIGHT_BITS = 27
OUTPUT_BITS = 30
"""The fraction bits of an output, which is sent in 32 bits. Lower bits would let one query read several weights."""

OUTPUT_DTYPE = np.dtype("<u4")

Doubles = NDArray[np.float64]

_MAX_EXPONENT = 300  # beyond the ratio of any two float32 values


@dataclass(frozen=True)
class AffineEncoding:
    """What a device must know of a `FixedPointMap`.

    Args:
        feature_count: The number of one sample's features.
        class_count: The number of logits.
        bias_exponent: The constant input is 2 to this power, so that the bias is about as large as the weights.
        weight_exponent: The weights were divided by 2 to this power.
        digest: The SHA-256 of the integer weights and both exponents. Shares need two servers that agree on it.

    Raises:
        InputError: A field is outside the protocol's limits.
    """

    feature_count: int
    class_count: int
    bias_exponent: int
    weight_exponent: int
    digest: bytes

    def __post_init__(self) -> None:
        check_range("feature_count", self.feature_count, 1, MAX_AFFINE_FEATURES)
        check_range("class_count", self.class_count, 1, MAX_AFFINE_WEIGHTS // self.feature_count)
        check_range("bias_exponent", self.bias_exponent, -_MAX_EXPONENT, _MAX_EXPONENT)
        check_range("weight_exponent", self.weight_exponent, -_MAX_EXPONENT, _MAX_EXPONENT)

    @property
    def input_count(self) -> int:
        """The number of features, plus the constant input."""
        return self.feature_count + 1

    def normalize_features(self, features: Floats) -> tuple[Doubles, float]:
        """Return the inputs of one sample, whose norm is 1, and the factor that converts their outputs to logits."""
        inputs = np.append(features.astype(np.float64), 2.0**self.bias_exponent)
        norm = math.sqrt(np.square(inputs).sum())
        return inputs / norm, norm * 2.0**self.weight_exponent


@dataclass(frozen=True, eq=False)
class FixedPointMap:
    """The integer `weights`, with a row for each class and a column for each input, and their `encoding`."""

    weights: NDArray[np.int64]
    encoding: AffineEncoding

    @classmethod
    def quantize(cls, weight: Floats, bias: Floats) -> "FixedPointMap":
        """Return the map that approximates `weight @ features + bias`, to WEIGHT_BITS bits of the largest row norm."""
        weight_norm = _compute_max_row_norm(weight) or 1.0
        max_bias = float(np.abs(bias).max())
        bias_exponent = math.frexp(max_bias / weight_norm)[1] if max_bias else -_MAX_EXPONENT
        weights = np.column_stack([weight, bias.astype(np.float64) * 2.0**-bias_exponent])
        weight_exponent = math.frexp(_compute_max_row_norm(weights))[1]
        weights *= 2.0 ** (WEIGHT_BITS - weight_exponent)
        integers = np.rint(weights, out=weights).astype("<i8", order="C")
        digest = hashlib.sha256(integers.data)
        digest.update(struct.pack("<2i", bias_exponent, weight_exponent))
        encoding = AffineEncoding(weight.shape[1], len(weight), bias_exponent, weight_exponent, digest.digest())
        return cls(integers, encoding)


def _compute_max_row_norm(matrix: Floats | Doubles) -> float:
    return math.sqrt(np.einsum("ij,ij->i", matrix, matrix, dtype=np.float64).max())
