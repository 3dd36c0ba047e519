"""Binarization of the features."""

from dataclasses import dataclass

from salt_client.defenses.base import Backward, Defense, register_defense
from salt_client.defenses.prf import RandomSampler
from salt_common.codecs.base import Codec
from salt_common.codecs.quantization import dequantize
from salt_common.utils.typing import Floats


@register_defense("binarization")
@dataclass(frozen=True)
class Binarization(Defense):
    """Reduces each sample's features to two levels. The gradient passes straight through."""

    def apply(self, features: Floats, random_source: RandomSampler) -> tuple[Floats, Backward]:
        return dequantize(*Codec("int1").build().quantize(features)), lambda gradient: gradient

    def __str__(self) -> str:
        return "binarized"
