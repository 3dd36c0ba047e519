"""Applies a sequence of defenses."""

from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from salt_client.defenses.base import Backward, Defense
from salt_client.defenses.prf import RandomSampler, RandomSource
from salt_common.errors import InputError
from salt_common.utils.typing import Floats


@dataclass(frozen=True)
class DefensePipeline:
    """The composition of `defenses`, in order.

    Attributes:
        defenses: The defenses to apply.
        settings_label: Encodes the parameters of all of them, and is part of every PRF label. If two settings shared
            their random values, a server could subtract one transmission from the other to remove the noise.
    """

    defenses: tuple[Defense, ...]
    settings_label: str

    def apply(self, features: Floats, random_source: RandomSource) -> tuple[Floats, Backward]:
        """Return the defended `features`, and their backward function. Each sample is one flat row.

        Raises:
            InputError: A defense violates the contract of `Defense.apply`.
        """
        output = features
        backward_functions = []
        for defense in self.defenses:
            source = random_source if defense.is_randomized else _reject_sampling
            sampler = RandomSampler(source, features, f"{defense.prf_label} {self.settings_label}")
            output, backward_function = defense.apply(_create_read_only_view(output), sampler)
            output = _validate_output(defense, output, features.shape)
            backward_functions.append(backward_function)

        def backward(gradient: Floats) -> Floats:
            for function in reversed(backward_functions):
                gradient = function(gradient)
            return gradient

        return output, backward


def _reject_sampling(features: np.ndarray, label: str, count: int) -> NoReturn:
    """Stand in for the PRF where a defense is declared deterministic: its PRF may have no secret key."""
    raise InputError("A defense uses its random_source, but is_randomized is False. Set it to True in its class.")


def _create_read_only_view(features: Floats) -> Floats:
    """Protect the caller's features, which later defenses also use as the input of their PRF."""
    view = features.view()
    view.flags.writeable = False
    return view


def _validate_output(defense: Defense, output: Floats, expected_shape: tuple[int, ...]) -> Floats:
    if np.shape(output) != expected_shape:
        raise InputError(f"{type(defense).__name__}.apply must return shape {expected_shape}, got {np.shape(output)}.")
    return np.asarray(output, np.float32)
