"""Channel pruning, after DISCO (Singh et al., 2021), with one mask for all images."""

from dataclasses import dataclass

import numpy as np

from salt_client.defenses.base import Backward, Defense, register_defense
from salt_client.defenses.prf import RandomSampler
from salt_common.errors import InputError
from salt_common.utils.typing import Floats


@register_defense("channel_pruning")
@dataclass(frozen=True)
class ChannelPruning(Defense):
    """Sets some channels of the features to zero.

    Attributes:
        is_kept: Whether each channel is transmitted.
        has_tokens: Whether the channels are the last dimension of the features, and not the first.
    """

    is_kept: tuple[bool, ...]
    has_tokens: bool

    def apply(self, features: Floats, random_source: RandomSampler) -> tuple[Floats, Backward]:
        channel_count = len(self.is_kept)
        if not channel_count or features.shape[1] % channel_count:
            raise InputError(f"is_kept has {channel_count} channels, which do not divide {features.shape[1]} features.")
        channel_mask = np.array(self.is_kept, np.float32)
        position_count = features.shape[1] // channel_count
        mask = np.tile(channel_mask, position_count) if self.has_tokens else channel_mask.repeat(position_count)
        return features * mask, lambda gradient: gradient * mask

    def __str__(self) -> str:
        return f"{self.is_kept.count(False)} of {len(self.is_kept)} channels pruned"
