"""Restores the spatial layout of features, without which a convolutional attacker understates the leak."""

import math
from collections.abc import Sequence
from functools import cache

from salt_common.codecs.transform import Array

_MAX_PREFIX_TOKENS = 16  # class, distillation and register tokens


def convert_to_maps(features: Array, image_size: Sequence[int]) -> Array:
    """Return a batch of tokens, or of channels-last maps, as batch × channels × rows × columns.

    `image_size` is the height and width of the model's input. Tokens that precede the patch tokens are omitted.
    """
    height, width = image_size
    if features.ndim == 3:
        row_count, column_count = find_token_grid(features.shape[1], height, width)
        patch_tokens = features[:, -row_count * column_count :]
        return patch_tokens.swapaxes(1, 2).reshape(len(features), -1, row_count, column_count)

    def has_image_aspect(row_count: int, column_count: int) -> bool:
        return abs(row_count * width - column_count * height) < max(height, width)

    is_channels_last = has_image_aspect(*features.shape[1:3]) and not has_image_aspect(*features.shape[2:])
    return features.swapaxes(2, 3).swapaxes(1, 2) if is_channels_last else features


@cache
def find_token_grid(token_count: int, height: int, width: int) -> tuple[int, int]:
    """Return the rows and columns of the grid of square patches that accounts for `token_count` tokens."""
    patch_sizes = range(1, min(height, width) + 1)
    # Patch sizes that tile the image exactly come first. Within each group, the finest grid that fits is selected.
    for patch_size in sorted(patch_sizes, key=lambda size: bool(height % size or width % size)):
        row_count = height // patch_size
        column_count = width // patch_size
        if 0 <= token_count - row_count * column_count <= min(_MAX_PREFIX_TOKENS, token_count // 2):
            return row_count, column_count
    row_count = min(max(round(math.sqrt(token_count * height / width)), 1), token_count)
    return row_count, token_count // row_count
