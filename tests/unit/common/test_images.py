"""Decoding of image formats, color modes and EXIF orientations."""

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image

from salt_common.data.preprocessing import Preprocessing
from salt_common.errors import InputError

RAMP = np.linspace(0, 255, 48 * 64).reshape(48, 64).round().astype(np.uint8)
IMAGE = Image.fromarray(np.stack([RAMP, RAMP[::-1], np.tile(np.arange(0, 256, 4, dtype=np.uint8), (48, 1))], axis=2))


def compute_mean_error(path, expected):
    actual = np.asarray(Preprocessing((3, 48, 64)).resize_and_crop(path), float)
    assert actual.shape == (48, 64, 3)
    return np.abs(actual - np.asarray(expected.convert("RGB"))).mean()


@pytest.mark.parametrize("name", ["a.JPG", "a.png", "a.webp", "a.avif", "a.HEIC", "a.tiff", "a.bmp", "é ü.gif"])
def test_file_format_is_decoded(tmp_path, name):
    pillow_heif.register_heif_opener()
    IMAGE.save(tmp_path / name)
    assert compute_mean_error(tmp_path / name, IMAGE) < 6


@pytest.mark.parametrize(("mode", "name"), [("L", "a.jpg"), ("P", "a.png"), ("CMYK", "a.jpg"), ("RGBA", "a.png")])
def test_color_mode_is_converted_to_rgb(tmp_path, mode, name):
    IMAGE.convert(mode).save(tmp_path / name)
    assert compute_mean_error(tmp_path / name, IMAGE.convert(mode)) < 3


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_16_bits_are_scaled_not_clipped(tmp_path, name):
    Image.fromarray(RAMP.astype(np.uint16) * 257).save(tmp_path / name)
    assert compute_mean_error(tmp_path / name, Image.fromarray(RAMP)) == 0


@pytest.mark.parametrize("name", ["a.jpg", "a.webp", "a.png"])
@pytest.mark.parametrize(
    ("orientation", "transpose"), [(3, "ROTATE_180"), (6, "ROTATE_90"), (8, "ROTATE_270"), (7, "TRANSVERSE")]
)
def test_exif_rotation_is_applied(tmp_path, name, orientation, transpose):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    IMAGE.transpose(Image.Transpose[transpose]).save(tmp_path / name, exif=exif)
    assert compute_mean_error(tmp_path / name, IMAGE) < 4


def test_transparent_pixels_become_white(tmp_path):
    transparent_image = IMAGE.convert("RGBA")
    transparent_image.putalpha(0)
    transparent_image.save(tmp_path / "a.png")
    assert compute_mean_error(tmp_path / "a.png", Image.new("RGB", (64, 48), "white")) == 0


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_image_over_pixel_limit_is_rejected(tmp_path):
    Image.new("1", (12_000, 11_000)).save(tmp_path / "a.png")
    with pytest.raises(InputError, match="megapixels"):
        Preprocessing().resize_and_crop(tmp_path / "a.png")


@pytest.mark.parametrize("byte_count", [0, 10, 700])
def test_error_names_the_truncated_file(tmp_path, byte_count):
    IMAGE.save(tmp_path / "a.jpg")
    (tmp_path / "truncated.jpg").write_bytes((tmp_path / "a.jpg").read_bytes()[:byte_count])
    with pytest.raises(InputError, match=r"truncated\.jpg"):
        Preprocessing().resize_and_crop(tmp_path / "truncated.jpg")
