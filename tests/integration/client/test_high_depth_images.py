"""Images of more than 8 bits a sample get one scale for the data set, which the adapter stores."""

import struct
import zlib
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import salt_client
from salt_common.data.loading import load_dataset
from salt_common.data.preprocessing import Preprocessing
from salt_server.models.pretraining_data import load_pretraining_data

RAMP = np.arange(256, dtype=np.uint8).reshape(16, 16)
PREPROCESSING = Preprocessing((3, 16, 16))


def write_16_bit_color_png(path, samples):
    """Write a 16-bit RGB or RGBA PNG, which Pillow cannot."""
    height, width, channel_count = samples.shape
    header = struct.pack(">IIBBBBB", width, height, 16, 2 if channel_count == 3 else 6, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def scale_to_12_bits(pixels):
    return np.rint(pixels * (4095 / 255)).astype(np.uint16)


@pytest.mark.parametrize(
    ("name", "dtype", "max_sample"),
    [
        ("a.png", np.uint16, 1023),
        ("a.png", np.uint16, 4095),
        ("a.tif", np.uint16, 16383),
        ("a.tif", np.int32, 254),
        ("a.tif", np.int32, 2**24),
        ("a.tif", np.float32, 1.001),
        ("a.tif", np.float32, 1.4),
        ("a.tif", np.float32, 4095),
    ],
)
def test_image_keeps_its_brightness(name, dtype, max_sample, tmp_path):
    Image.fromarray((RAMP / 255 * max_sample).astype(dtype)).save(tmp_path / name)
    np.testing.assert_allclose(PREPROCESSING.resize_and_crop(tmp_path / name)[..., 0].astype(int), RAMP, atol=1)


@pytest.mark.parametrize("has_alpha", [False, True])
def test_12_bit_color_keeps_all_levels(has_alpha, tmp_path):
    pixels = np.dstack([RAMP, RAMP.T, RAMP[::-1]])
    alpha = [np.full(RAMP.shape, 65535)] if has_alpha else []
    write_16_bit_color_png(tmp_path / "a.png", np.dstack([scale_to_12_bits(pixels), *alpha]))
    np.testing.assert_array_equal(PREPROCESSING.resize_and_crop(tmp_path / "a.png"), pixels)
    version_1_pixels = PREPROCESSING.to_version_1().resize_and_crop(tmp_path / "a.png")
    np.testing.assert_array_equal(version_1_pixels, scale_to_12_bits(pixels) >> 8)


def test_non_finite_samples_do_not_affect_scale():
    samples = RAMP / np.float32(255)
    samples[0, :3] = np.nan, np.inf, -np.inf
    actual = PREPROCESSING.resize_and_crop(Image.fromarray(samples))[..., 0]
    assert actual[0, :3].tolist() == [0, 255, 0]
    np.testing.assert_array_equal(actual[1:], RAMP[1:])


def test_version_1_keeps_its_fixed_scale():
    image = Image.fromarray(scale_to_12_bits(RAMP))
    assert PREPROCESSING.to_version_1().fit_white_levels([image]).resize_and_crop(image).max() == 16


def test_pretraining_uses_one_scale(tmp_path):
    for name, pixels in {"bright": RAMP, "dark": RAMP // 5}.items():
        (tmp_path / name).mkdir()
        Image.fromarray(scale_to_12_bits(pixels)).save(tmp_path / name / "a.png")
    train, _ = load_pretraining_data(load_dataset(tmp_path), holdout_fraction=0)
    np.testing.assert_array_equal(train.images[..., 0], [RAMP, RAMP // 5])


def test_adapter_applies_scale_of_its_data_set(model, fast_recipe, tmp_path):
    """The darker class would look like 10-bit data if each image had its own scale."""
    digits = load_dataset("digits", ["0"]).train.images
    classes = {"bright": digits[:20], "dark": digits[20:40] // 5, "unseen/dark": digits[40:46] // 5}
    for name, images in classes.items():
        directory = tmp_path / name if "/" in name else tmp_path / "data" / name
        directory.mkdir(parents=True)
        for index, pixels in enumerate(images):
            Image.fromarray(scale_to_12_bits(pixels)).save(directory / f"{index}.png")
    result = salt_client.train(model, tmp_path / "data", recipe=replace(fast_recipe, epochs=1, width=8))
    result.save(tmp_path / "adapter")
    salt_client.export(salt_client.load_adapter(tmp_path / "adapter"), tmp_path / "export")

    dark_path = tmp_path / "unseen" / "dark" / "0.png"
    for name in ("adapter", "export"):
        predictor = salt_client.Predictor(model, salt_client.load_adapter(tmp_path / name))
        expected = predictor.preprocessing.resize_and_crop(classes["unseen/dark"][0])
        np.testing.assert_array_equal(predictor.preprocessing.resize_and_crop(dark_path), expected)
        assert predictor(dark_path).label == "dark"
    adapter = salt_client.load_adapter(tmp_path / "adapter")
    assert salt_client.evaluate(model, tmp_path / "unseen", adapter).accuracy == 1
    audit_result = salt_client.audit(model, tmp_path / "data", adapter, steps=1)
    brightest = sorted(float(image.max()) for image in audit_result.originals)
    assert brightest[0] < brightest[-1] / 4


def test_hot_pixel_does_not_set_the_scale():
    samples = scale_to_12_bits(RAMP)
    samples[0, 0] = 65535
    image = Image.fromarray(samples)
    actual = PREPROCESSING.fit_white_levels([image]).resize_and_crop(image)[..., 0]
    np.testing.assert_array_equal(actual[1:], RAMP[1:])


def test_image_far_above_the_stored_white_level_is_rejected(tmp_path):
    fitted = PREPROCESSING.fit_white_levels([Image.fromarray(scale_to_12_bits(RAMP))])
    Image.fromarray(RAMP * np.uint16(257)).save(tmp_path / "deep.png")
    with pytest.raises(salt_client.SaltError, match=r"deep\.png.*65535.*4095"):
        fitted.resize_and_crop(tmp_path / "deep.png")
