"""The conversion of tokens and channels-last maps to channels-first maps."""

import numpy as np
import pytest

from salt_client.nn.feature_maps import convert_to_maps


@pytest.mark.parametrize("prefix_count", [0, 1, 5])
@pytest.mark.parametrize(
    ("image_size", "grid"),
    [((224, 224), (14, 14)), ((256, 128), (16, 8)), ((32, 64), (4, 8)), ((224, 448), (16, 32)), ((100, 150), (6, 9))],
)
def test_tokens_return_to_their_grid(image_size, grid, prefix_count):
    maps = np.random.default_rng(0).random((2, 3, *grid), np.float32)
    tokens = np.concatenate([np.zeros((2, prefix_count, 3)), maps.reshape(2, 3, -1).transpose(0, 2, 1)], axis=1)
    np.testing.assert_array_equal(convert_to_maps(tokens, image_size), maps)


@pytest.mark.parametrize("shape", [(96, 28, 28), (28, 28, 28)])
def test_channels_first_maps_are_unchanged(shape):
    maps = np.random.default_rng(0).random((1, *shape), np.float32)
    np.testing.assert_array_equal(convert_to_maps(maps, (224, 224)), maps)


def test_channels_last_maps_are_transposed():
    maps = np.random.default_rng(0).random((1, 96, 14, 28), np.float32)
    np.testing.assert_array_equal(convert_to_maps(maps.transpose(0, 2, 3, 1), (112, 224)), maps)
