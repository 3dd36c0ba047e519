"""Conversion from embedded ICC profiles to sRGB."""

import struct

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms

from salt_common.data.preprocessing import Preprocessing
from tests.support.commands import create_noise_images

PREPROCESSING = Preprocessing((3, 16, 16))
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
LINEAR_LEVEL = 55
SRGB_LEVEL = 128  # 255 × (1.055 × (55 / 255) ^ (1 / 2.4) − 0.055)


def create_linear_profile(color_space):
    """Return the sRGB profile with linear tone curves, for the color space b"RGB " or b"GRAY"."""
    profile = bytearray(SRGB_PROFILE)
    tag_position = profile.index(b"rTRC")
    (curve_offset,) = struct.unpack_from(">I", profile, tag_position + 4)  # the three channels share one curve
    profile[curve_offset : curve_offset + 12] = b"curv" + bytes(8)  # a curve with no points is the identity
    profile[16:20] = color_space
    if color_space == b"GRAY":
        profile[tag_position : tag_position + 4] = b"kTRC"
    return bytes(profile)


def save_gray_square(path, mode, profile):
    pillow_heif.register_heif_opener()
    image = Image.new("L", (16, 16), LINEAR_LEVEL)
    image = Image.fromarray(np.asarray(image, np.uint16) * 257) if mode == "I;16" else image.convert(mode)
    image.save(path, icc_profile=profile)
    return path


@pytest.mark.parametrize(
    ("name", "mode", "color_space"),
    [
        *((f"a.{suffix}", "RGB", b"RGB ") for suffix in ("jpg", "tif", "webp", "avif", "heic")),
        *(("a.png", mode, b"RGB ") for mode in ("RGB", "RGBA", "P")),
        *(("a.png", mode, b"GRAY") for mode in ("L", "LA", "I;16")),
    ],
)
def test_profile_is_converted_to_srgb(tmp_path, name, mode, color_space):
    path = save_gray_square(tmp_path / name, mode, create_linear_profile(color_space))
    with Image.open(path) as image:
        for source in (path, image):
            pixels = Preprocessing((3, 16, 16), white_levels={"uint16": 65535}).resize_and_crop(source)
            np.testing.assert_allclose(pixels, SRGB_LEVEL, atol=2)


def test_format_1_preprocessing_ignores_the_profile(tmp_path):
    path = save_gray_square(tmp_path / "a.png", "RGB", create_linear_profile(b"RGB "))
    assert (PREPROCESSING.to_version_1().resize_and_crop(path) == LINEAR_LEVEL).all()


@pytest.mark.parametrize("profile", [SRGB_PROFILE, create_linear_profile(b"GRAY"), b"damaged"], ids=len)
def test_srgb_or_inapplicable_profile_changes_no_pixel(tmp_path, profile, caplog):
    pixels = create_noise_images(1, 0, side=16)[0]
    Image.fromarray(pixels).save(tmp_path / "a.png", icc_profile=profile)
    np.testing.assert_array_equal(PREPROCESSING.resize_and_crop(tmp_path / "a.png"), pixels)
    assert ("damaged color profile" in caplog.text) == (profile == b"damaged")
