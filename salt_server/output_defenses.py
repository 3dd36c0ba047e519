"""Defenses that make a tail's outputs coarser, so that copying it takes more queries. See docs/vendor-audit.md."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from salt_common.codecs.base import Codec
from salt_common.codecs.quantization import dequantize
from salt_common.utils.registry import Registry
from salt_common.utils.typing import Floats
from salt_server.model_config import ModelOptions

Output = Literal["logits", "gradients"]


class OutputDefense(ABC):
    """Transforms each sample of one kind of output. It is registered under its key in `ModelOptions`.

    Attributes:
        output: "logits" are those of predictions. A training step gets exact logits, since devices verify gradients
            against them, and its gradient reveals more than they do.
    """

    output: ClassVar[Output]

    @abstractmethod
    def apply(self, values: Floats) -> Floats:
        """Return the coarser batch. Several threads may call this at once."""

    @classmethod
    @abstractmethod
    def select_audit_setting(cls, logits: Floats) -> float:
        """Return the value of the option that an audit measures, for a model that returns `logits`."""


OUTPUT_DEFENSES: Registry[OutputDefense] = Registry("output defense")


@OUTPUT_DEFENSES.register("top_logits")
@dataclass(frozen=True)
class TopLogits(OutputDefense):
    """Keeps the `count` largest logits, and replaces each of the others by their mean."""

    count: int
    output = "logits"

    def apply(self, values: Floats) -> Floats:
        if self.count >= values.shape[1]:
            return values
        other_indices = np.argsort(-values, axis=1, kind="stable")[:, self.count :]
        means = np.take_along_axis(values, other_indices, axis=1).mean(axis=1, keepdims=True)
        result = values.copy()
        np.put_along_axis(result, other_indices, means, axis=1)
        return result

    @classmethod
    def select_audit_setting(cls, logits: Floats) -> int:
        return 1


@OUTPUT_DEFENSES.register("logit_step")
@dataclass(frozen=True)
class RoundedLogits(OutputDefense):
    """Rounds logits to multiples of `step`. The top class gets a quarter step more, so that it wins any tie."""

    step: float
    output = "logits"

    def apply(self, values: Floats) -> Floats:
        levels = np.round(values / np.float32(self.step))
        levels[np.arange(len(values)), values.argmax(axis=1)] += 0.25
        return levels * np.float32(self.step)

    @classmethod
    def select_audit_setting(cls, logits: Floats) -> float:
        return float(f"{1.5 * logits.std(axis=1).mean():.1g}") or 1.0


@OUTPUT_DEFENSES.register("one_bit_gradients")
@dataclass(frozen=True)
class OneBitGradients(OutputDefense):
    """Applies the codec in which a device requests gradients by default, even if it requests a finer one."""

    is_enabled: bool = True
    output = "gradients"

    def apply(self, values: Floats) -> Floats:
        if not self.is_enabled:
            return values
        return dequantize(*Codec("int1").build().quantize(values.reshape(len(values), -1))).reshape(values.shape)

    @classmethod
    def select_audit_setting(cls, logits: Floats) -> bool:
        return True


def create_output_defense(key: str, setting: float) -> OutputDefense:
    """Return the defense that the option `key` with the value `setting` selects."""
    return OUTPUT_DEFENSES.get_class(key)(setting)  # type: ignore[call-arg]


def create_output_defenses(options: ModelOptions) -> tuple[OutputDefense, ...]:
    """Return the defenses that `options` enable, in the order in which they apply."""
    return tuple(create_output_defense(key, getattr(options, key)) for key in OUTPUT_DEFENSES if getattr(options, key))


def derive_fingerprint(fingerprint: str, defenses: Iterable[OutputDefense]) -> str:
    """Return the fingerprint under `defenses`. A logit defense changes it, since a readout is fitted to the logits."""
    settings = [
        f"{name}={float(value)!r}"
        for defense in defenses
        if defense.output == "logits"
        for name, value in vars(defense).items()
    ]
    if not settings:
        return fingerprint
    return hashlib.sha256(" ".join([fingerprint, *settings]).encode()).hexdigest()[: len(fingerprint)]


def apply_output_defenses(defenses: Iterable[OutputDefense], output: Output, values: Floats) -> Floats:
    """Return `values` after those of `defenses` that apply to the kind `output`."""
    for defense in defenses:
        if defense.output == output:
            values = defense.apply(values)
    return values
