import numpy as np
import pytest
import torch
from PIL import Image

from salt_common.data.fixed_point_resampling import resample_axis


@pytest.mark.parametrize("resample", [Image.Resampling.BILINEAR, Image.Resampling.BICUBIC])
@pytest.mark.parametrize("shape", [(1, 1), (9, 7), (24, 100), (301, 77)])
def test_pixels_equal_those_of_torch(shape, resample):
    pixels = np.random.default_rng(0).integers(0, 256, (*shape, 3), dtype=np.uint8)
    batch = torch.from_numpy(pixels).permute(2, 0, 1)[None]
    expected = torch.nn.functional.interpolate(batch, (24, 31), mode=resample.name.lower(), antialias=True)
    actual = resample_axis(resample_axis(pixels, 1, 31, resample), 0, 24, resample)
    np.testing.assert_array_equal(actual, expected[0].permute(1, 2, 0).numpy())
