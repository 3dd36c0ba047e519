"""Resizing and cropping, against timm's transforms and against format 1's algorithm."""

import math
import sys

import numpy as np
import pytest
from PIL import Image, ImageOps
from timm.data import create_transform

from salt_common.data.preprocessing import Preprocessing
from salt_common.errors import InputError
from tests.support.commands import run_command

IMAGE_SIZES = [(75, 50), (53, 90), (64, 64), (20, 31), (403, 301)]


def create_noise_image(size, channel_count=3):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (size[1], size[0], channel_count), np.uint8))


def save_with_orientation(image, path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    image.save(path, exif=exif)
    return path


def compute_max_error(preprocessing, source, expected):
    """Return the largest difference from the tensor `expected`, in 8-bit levels."""
    actual = preprocessing.normalize(preprocessing.resize_and_crop(source)[None])[0]
    return np.abs((actual - expected.numpy()) * np.reshape(preprocessing.std, (3, 1, 1))).max() * 255


def convert_to_rgb(image):
    image = ImageOps.exif_transpose(image).convert("RGBA")
    background = Image.new("RGB", image.size, "white")
    background.paste(image, mask=image)
    return background


@pytest.fixture
def small_strips(monkeypatch):
    monkeypatch.setattr("salt_common.data.decoding._STRIP_PIXELS", 10_000)
    monkeypatch.setattr("salt_common.data.decoding._LARGE_IMAGE_PIXELS", 10_000)


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize("input_size", [(3, 32, 32), (3, 40, 25)])
@pytest.mark.parametrize(("crop_fraction", "interpolation"), [(0.95, "bicubic"), (1.0, "bilinear"), (1.15, "bicubic")])
def test_pixels_equal_timm_transform(crop_mode, input_size, crop_fraction, interpolation):
    settings = {"input_size": input_size, "interpolation": interpolation, "crop_mode": crop_mode}
    preprocessing = Preprocessing.from_settings(settings | {"crop": crop_fraction})
    transform = create_transform(**settings, crop_pct=crop_fraction)
    if transform.transforms[0].interpolation.value != interpolation:
        pytest.skip("old releases of timm ignore the interpolation of a non-square center crop")
    for size in IMAGE_SIZES:
        image = create_noise_image(size)
        assert compute_max_error(preprocessing, image, transform(image)) < 0.01, size


def test_large_jpeg_is_decoded_at_full_resolution(tmp_path):
    create_noise_image((640, 480)).save(tmp_path / "a.jpg")
    expected = create_transform(32, crop_pct=1.0)(Image.open(tmp_path / "a.jpg"))
    assert compute_max_error(Preprocessing((3, 32, 32)), tmp_path / "a.jpg", expected) < 0.01


@pytest.mark.parametrize("size", [(3, 700), (20_000, 5)])
def test_elongated_image_matches_timm_to_rounding(size):
    image = create_noise_image(size)
    expected = create_transform(32, crop_pct=0.875, interpolation="bicubic")(image)
    preprocessing = Preprocessing((3, 32, 32), crop_fraction=0.875, interpolation="bicubic")
    assert compute_max_error(preprocessing, image, expected) < 2.01


@pytest.mark.parametrize("orientation", range(1, 9))
def test_conversion_in_strips_equals_conversion_of_whole_image(orientation, small_strips, tmp_path):
    path = save_with_orientation(create_noise_image((203, 151), 4), tmp_path / "a.png", orientation)
    expected = create_transform(32, crop_pct=0.875)(convert_to_rgb(Image.open(path)))
    assert compute_max_error(Preprocessing((3, 32, 32), crop_fraction=0.875), path, expected) < 0.01


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize(("name", "channel_count", "orientation"), [("a.jpg", 3, 6), ("a.png", 4, 1), ("a.png", 3, 7)])
def test_version_1_equals_format_1_algorithm(interpolation, name, channel_count, orientation, small_strips, tmp_path):
    width = 12
    height = 16
    crop_fraction = 0.9
    preprocessing = Preprocessing(
        (3, height, width), crop_fraction=crop_fraction, interpolation=interpolation, version=1
    )
    for size in [*IMAGE_SIZES, (120, 101)]:
        path = save_with_orientation(create_noise_image(size, channel_count), tmp_path / name, orientation)
        with Image.open(path) as file:
            file.draft(None, (2 * math.ceil(height / crop_fraction),) * 2)
            image = convert_to_rgb(file)
        scale = crop_fraction * min(image.width / width, image.height / height)
        left = (image.width - width * scale) / 2
        top = (image.height - height * scale) / 2
        box = (left, top, image.width - left, image.height - top)
        expected = image.resize((width, height), Image.Resampling[interpolation.upper()], box, reducing_gap=3)
        np.testing.assert_array_equal(preprocessing.resize_and_crop(path), expected, err_msg=str(size))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"input_size": [1, 8, 8]}, r"input_size must be .* got \(1, 8, 8\)"),
        ({"mean": [0, 0, math.nan]}, r"mean must be .* got \(0, 0, nan\)"),
        ({"std": [1, 1]}, r"std must be .* got \(1, 1\)"),
        ({"std": [1, 1, 0]}, "std must be .* got 0"),
        ({"crop": 3}, "crop must be .* got 3"),
        ({"crop": "1"}, "wrong type"),
        ({"interpolation": "cubic"}, "interpolation must be .* got 'cubic'"),
    ],
)
def test_invalid_setting_is_rejected(settings, message):
    with pytest.raises(InputError, match=message):
        Preprocessing.from_settings(settings)


def test_restoring_contrast_keeps_border_color():
    served = Preprocessing((3, 32, 32), crop_mode="border")
    restored = served.replace_normalization((0.1, 0.1, 0.1), (0.05, 0.05, 0.05))
    image = create_noise_image((75, 50))
    np.testing.assert_array_equal(restored.resize_and_crop(image), served.resize_and_crop(image))


def test_rotated_jpeg_with_mistyped_exif_tag_is_read(tmp_path):
    exif = Image.Exif()
    exif.update({0x010F: "maker", 0x0112: 6})
    create_noise_image((24, 16)).save(tmp_path / "valid.jpg", exif=exif)
    content = (tmp_path / "valid.jpg").read_bytes()
    make_entry = b"\x01\x0f\x00\x02"
    resolution_entry = b"\x01\x1a\x00\x02"  # XResolution must be a rational, not ASCII
    assert make_entry in content
    (tmp_path / "mistyped.jpg").write_bytes(content.replace(make_entry, resolution_entry, 1))
    preprocessing = Preprocessing((3, 24, 16))
    expected = convert_to_rgb(Image.open(tmp_path / "valid.jpg"))
    for source in (tmp_path / "mistyped.jpg", Image.open(tmp_path / "mistyped.jpg")):
        np.testing.assert_array_equal(preprocessing.resize_and_crop(source), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_two_large_rgba_images_need_one_buffer(tmp_path):
    side = 5000
    Image.new("RGBA", (side, side)).save(tmp_path / "a.png", compress_level=1)
    program = """
import re, sys
from concurrent.futures import ThreadPoolExecutor
from salt_common.data.preprocessing import Preprocessing

def read_peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])

initial_bytes = read_peak_bytes()
list(ThreadPoolExecutor(2).map(Preprocessing().resize_and_crop, [sys.argv[1]] * 2))
print(read_peak_bytes() - initial_bytes)
"""
    process = run_command("python", "-c", program, tmp_path / "a.png")
    assert process.returncode == 0, process.stderr
    assert int(process.stdout) < 1.9 * 4 * side**2


def test_image_over_side_limit_is_rejected(tmp_path):
    Image.new("1", (1, 65_536)).save(tmp_path / "a.png")
    with pytest.raises(InputError, match=r"a\.png is 1 × 65536.*65,535"):
        Preprocessing().resize_and_crop(tmp_path / "a.png")


def test_progressive_jpeg_over_its_limit_is_rejected(tmp_path):
    Image.new("RGB", (17, 19)).save(tmp_path / "a.jpg", progressive=True)
    header_size = (19).to_bytes(2, "big") + (17).to_bytes(2, "big")
    large_size = (9000).to_bytes(2, "big") * 2
    (tmp_path / "a.jpg").write_bytes((tmp_path / "a.jpg").read_bytes().replace(header_size, large_size, 1))
    with pytest.raises(InputError, match=r"9000 × 9000.*65 megapixels"):
        Preprocessing().resize_and_crop(tmp_path / "a.jpg")


@pytest.mark.parametrize("images", [[], iter(()), np.empty((0, 8, 8), np.uint8), "a.png", Image.new("L", (8, 8))])
def test_preprocess_rejects_empty_or_unbatched_input(model, images):
    with pytest.raises(InputError, match="list of"):
        model.preprocess(images)
