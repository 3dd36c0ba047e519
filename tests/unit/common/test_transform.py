"""The linear transform and the entropy coder of its coefficients."""

from contextlib import suppress

import numpy as np
import pytest
import safetensors.numpy
import torch
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from salt_common.codecs.base import Codec
from salt_common.codecs.rice import MAX_LEVEL, decode_levels, encode_levels
from salt_common.codecs.transform import Decoder, Encoder, PatchLayout
from salt_common.errors import InputError

SHAPES = [(3, 4, 8), (5, 6, 7), (9, 4), (7, 6)]


def create_orthonormal_transform(feature_shape):
    rng = np.random.default_rng(0)
    layout = PatchLayout.select(feature_shape)
    sizes = (layout.channel_count, layout.channel_count * layout.patch_area)
    bases = [np.linalg.qr(rng.standard_normal((size, size)))[0] for size in sizes]
    mean = rng.standard_normal(layout.channel_count)
    return Encoder.create(layout, mean, *bases), Decoder.create(layout, mean, *bases)


def sample_normal(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


@pytest.mark.parametrize("shape", SHAPES)
def test_decoder_inverts_the_encoder_of_an_orthonormal_basis(shape):
    encoder, decoder = create_orthonormal_transform(shape)
    features = sample_normal(2, *shape)
    coefficients = encoder.encode(features)
    assert coefficients.shape == (2, *decoder.latent_shape)
    np.testing.assert_allclose(decoder.decode(coefficients), features, atol=0.06)


def test_coefficients_depend_only_on_their_own_patch():
    encoder, _ = create_orthonormal_transform((3, 8, 12))
    gradient = np.zeros((1, *encoder.latent_shape), np.float32)
    gradient[0, :, 4] = 1
    expected = np.zeros((8, 12), np.bool_)
    expected[4:, 4:8] = True
    np.testing.assert_array_equal(encoder.backward(gradient)[0].any(axis=0), expected)


@pytest.mark.parametrize("shape", SHAPES)
def test_backward_functions_equal_autograd(shape):
    encoder, decoder = create_orthonormal_transform(shape)
    for projection, method, input_shape in ((encoder, "encode", shape), (decoder, "decode", decoder.latent_shape)):
        inputs = torch.from_numpy(sample_normal(2, *input_shape)).requires_grad_()
        outputs = getattr(projection.map_arrays(torch.from_numpy), method)(inputs)
        grad_output = sample_normal(*outputs.shape)
        outputs.backward(torch.from_numpy(grad_output))
        np.testing.assert_allclose(projection.backward(grad_output), inputs.grad, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "value", "expected_message"),
    [
        ("mean", np.full(3, np.nan, np.float32), "finite"),
        ("patch_basis_scales", np.full(48, np.inf, np.float32), "finite"),
        ("channel_basis", np.zeros((3, 4), np.int8), "1 to 3 columns"),
        ("patch_basis", np.zeros((48, 48), np.float32), "int8"),
        ("patch_shape", np.array([4, 8], np.uint8), "at most 4"),
        ("patch_shape", np.array([0, 1], np.uint8), "got 0"),
        ("mean", np.zeros(4, np.float32), "3 float32"),
    ],
)
def test_invalid_decoder_is_rejected(name, value, expected_message):
    arrays = safetensors.numpy.load(create_orthonormal_transform((3, 4, 8))[1].to_bytes())
    with pytest.raises(InputError, match=expected_message):
        Decoder.from_bytes(safetensors.numpy.save(arrays | {name: value}), (3, 4, 8))


@given(st.integers(0, 2000), st.binary(min_size=1, max_size=4))
def test_corrupted_decoder_is_rejected_or_usable(offset, replacement):
    content = create_orthonormal_transform((3, 4, 4))[1].to_bytes()
    try:
        decoder = Decoder.from_bytes(content[:offset] + replacement + content[offset + len(replacement) :], (3, 4, 4))
    except InputError:
        return
    assert np.isfinite(decoder.decode(np.ones((1, *decoder.latent_shape), np.float32))).all()


@given(st.lists(st.tuples(st.integers(0, 300), st.integers(-3, 3) | st.integers(-MAX_LEVEL, MAX_LEVEL)), max_size=120))
def test_levels_round_trip_within_the_payload_bound(runs):
    levels = np.array([0, *(value for gap, level in runs for value in [0] * gap + [level])], np.float32)
    payload = encode_levels(levels)
    np.testing.assert_array_equal(decode_levels([payload], len(levels)), [levels])
    assert len(payload) <= Codec("rice").build().get_payload_size(len(levels))


@pytest.mark.parametrize("count", [1, 33, 1000])
def test_extreme_levels_fit_the_payload_bound(count):
    levels = np.resize(np.repeat(np.array([MAX_LEVEL, 2], np.float32), 32), count)
    assert len(encode_levels(levels)) <= Codec("rice").build().get_payload_size(count)


@pytest.mark.parametrize("count", [1 << 16, (1 << 16) + 1, 150_000])
def test_long_vector_round_trips_in_segments(count):
    codec = Codec("rice").build()
    levels = np.random.default_rng(count).laplace(size=(1, count)).round().astype(np.float32)
    payload = codec.encode(levels)
    np.testing.assert_array_equal(codec.decode(payload, levels.shape), levels)
    with pytest.raises(InputError, match="truncated"):
        codec.decode(payload[:-2], levels.shape)


def test_segment_longer_than_its_bound_is_rejected():
    with pytest.raises(InputError, match="a segment of 65536 levels"):
        Codec("rice").build().decode((1 << 19).to_bytes(4, "little") + bytes(1 << 19), (4, 1 << 16))


@given(st.binary(max_size=40), st.integers(1, 500))
def test_arbitrary_payload_is_rejected_or_gives_bounded_levels(payload, count):
    with suppress(InputError):
        levels = decode_levels([payload], count)
        assert levels.shape == (1, count)
        assert np.abs(levels).max() <= MAX_LEVEL


@given(st.lists(st.binary(max_size=30) | st.integers(0, 1000), min_size=2, max_size=5))
def test_payloads_decode_together_as_they_do_alone(items):
    def create_payload(seed):
        return encode_levels(np.random.default_rng(seed).laplace(scale=seed % 4, size=100).round())

    def decode_or_reject(payloads):
        with suppress(InputError):
            return decode_levels(payloads, 100).tolist()

    payloads = [item if isinstance(item, bytes) else create_payload(item) for item in items]
    rows = [decode_or_reject([payload]) for payload in payloads]
    assert decode_or_reject(payloads) == (None if None in rows else [row for (row,) in rows])


def test_truncated_payload_is_rejected():
    with pytest.raises(InputError, match="truncated"):
        decode_levels([encode_levels(np.arange(100, dtype=np.float32))[:-3]], 100)


def test_coder_is_near_the_entropy_of_sorted_coefficients():
    scales = 4 / np.sqrt(np.arange(1, 2001))
    levels = np.rint(np.random.default_rng(0).laplace(size=(400, 2000)) * scales).astype(np.float32)
    counts = np.stack([(levels == level).sum(axis=0) for level in np.unique(levels)])
    entropy_bytes = -(counts * np.log2(np.maximum(counts, 1) / len(levels))).sum() / len(levels) / 8
    size = np.mean([len(encode_levels(row)) for row in levels[:20]])
    assert size < 1.2 * entropy_bytes
    assert size < 0.8 * np.mean([len(zstandard.compress(row.astype(np.int8).tobytes(), 19)) for row in levels[:20]])
