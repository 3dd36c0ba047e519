import tracemalloc

import lz4.block
import numpy as np
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from salt_common.channel.drop_pattern import DropPattern
from salt_common.codecs.base import BUILT_IN_ENCODINGS, COMPACT, Codec
from salt_common.codecs.compression import COMPRESSIONS
from salt_common.errors import InputError
from salt_common.protocol import tensors
from salt_common.protocol.generated import tail_pb2 as pb

batches = arrays(
    np.float32, st.tuples(st.integers(1, 4), st.integers(1, 37)), elements=st.floats(-(2.0**40), 2.0**40, width=32)
)
codecs = st.builds(Codec, st.sampled_from(BUILT_IN_ENCODINGS), st.sampled_from(COMPRESSIONS))
drop_patterns = st.builds(DropPattern, st.tuples(st.floats(0, 1)), st.integers(0, 2**64 - 1), st.booleans())


def round_trip(array, codec, drops=()):
    message = pb.Tensor.FromString(tensors.pack(array, codec, drops).SerializeToString())
    return tensors.unpack(message, array.shape[1:], len(array))


def create_features(rectified=True):
    values = np.random.default_rng(0).standard_normal((16, 4096), np.float32)
    return np.maximum(values, 0) if rectified else values


@given(batches, st.sampled_from(COMPRESSIONS))
def test_fp32_is_exact(batch, compression):
    assert round_trip(batch, Codec("fp32", compression)).tobytes() == batch.tobytes()


@given(batches, st.sampled_from([("fp16", 1 / 2000), ("int8", 1 / 239)]))
def test_error_is_bounded_by_the_range_of_each_sample(batch, case):
    encoding, relative_bound = case
    bound = relative_bound * np.abs(batch).max(axis=1, keepdims=True) + 1e-30
    assert (np.abs(round_trip(batch, Codec(encoding, "zstd")) - batch) <= bound).all()


@given(batches, codecs)
def test_zero_stays_zero_above_one_bit(batch, codec):
    if codec.encoding != "int1":
        assert not round_trip(batch, codec)[batch == 0].any()


@given(batches, codecs, st.lists(drop_patterns, max_size=1))
def test_deferred_dequantization_gives_the_same_values(batch, codec, drops):
    message = tensors.pack(batch, codec, drops)
    actual = tensors.unpack_quantized(message, batch.shape[1:], len(batch)).to_floats()
    np.testing.assert_array_equal(actual, tensors.unpack(message, batch.shape[1:], len(batch)))


@given(batches, codecs, drop_patterns)
def test_dropped_elements_are_zero_and_the_rest_are_rescaled(batch, codec, drops):
    mask = drops.compute_mask(batch.shape)
    scale = batch.shape[1] / np.maximum(mask.sum(axis=1, keepdims=True), 1) if drops.rescale else 1
    received = round_trip(batch, codec, [drops])
    assert not received[~mask].any()
    np.testing.assert_allclose(received, round_trip(batch, codec) * mask * scale, rtol=1e-5, atol=1e-37)


@pytest.mark.parametrize("rectified", [True, False])
@pytest.mark.parametrize(
    ("encoding", "bits", "max_error"),
    [("fp16", 16, 0.001), ("int8", 8, 0.02), ("int4", 4, 0.16), ("int2", 2, 0.45), ("int1", 1, 0.62)],
)
def test_lossy_codec_has_bounded_nonzero_error_and_expected_size(encoding, bits, max_error, rectified):
    batch = create_features(rectified)
    error = np.linalg.norm(round_trip(batch, Codec(encoding)) - batch) / np.linalg.norm(batch)
    assert 0 < error < max_error
    assert len(tensors.pack(batch, Codec(encoding)).payload) == batch.size * bits // 8


def test_training_codec_takes_two_bits_and_keeps_outliers():
    batch = create_features()
    batch[:, 0] = 40
    assert tensors.pack(batch, COMPACT.training).ByteSize() * 8 / batch.size < 2.1
    np.testing.assert_allclose(round_trip(batch, COMPACT.training)[:, 0], 40, atol=0.5)


def test_compression_is_skipped_unless_it_shrinks_the_payload():
    assert (
        tensors.read_codec(tensors.pack(create_features(rectified=False), Codec("int1", "lz4")).codec).compression
        == "none"
    )
    assert tensors.read_codec(tensors.pack(create_features(), Codec("fp32", "lz4")).codec).compression == "lz4"


def test_only_kept_elements_are_sent_at_per_sample_drop_rates():
    batch = np.ones((2, 20_000), np.float32)
    drops = [DropPattern((0.25, 0.75), 1, False)]
    np.testing.assert_allclose(round_trip(batch, Codec(), drops).mean(axis=1), [0.75, 0.25], atol=0.01)
    assert len(tensors.pack(batch, Codec(), drops).payload) == pytest.approx(batch.nbytes / 2, rel=0.02)


def test_mask_matches_the_protocol_specification():
    words = [int(word) for word in np.random.PCG64(7).random_raw(3)]
    expected = [(word >> shift) & 0xFFFF >= 2**15 for word in words for shift in (0, 16, 32, 48)]
    assert words[0] == 11530976094092348043
    assert DropPattern((0.5,), 7, False).compute_mask((2, 5)).ravel().tolist() == expected[:10]


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_pack_and_unpack_reject_nonfinite_and_huge_values(value):
    batch = np.array([[1, value]], np.float32)
    with pytest.raises(InputError, match="NaN"):
        tensors.pack(batch, Codec("int8"))
    with pytest.raises(InputError, match="NaN"):
        tensors.unpack(pb.Tensor(shape=[1, 2], codec=tensors.write_codec(Codec()), payload=batch.tobytes()), [2], 1)


@pytest.mark.parametrize("size", [8, 1 << 26])
@pytest.mark.parametrize("method", ["zstd", "lz4"])
def test_payload_of_wrong_size_is_rejected_with_bounded_allocation(method, size):
    payload = zstandard.compress(bytes(size)) if method == "zstd" else lz4.block.compress(bytes(size), store_size=False)
    tensor = pb.Tensor(shape=[1, 4], codec=tensors.write_codec(Codec("fp32", method)), payload=payload)
    tracemalloc.start()
    with pytest.raises(InputError, match="16 bytes"):
        tensors.unpack(tensor, [4], 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


@pytest.mark.parametrize("encoding", BUILT_IN_ENCODINGS)
def test_decoded_sample_is_independent_of_its_batch(encoding):
    batch = np.stack(
        [
            1000 * create_features()[0],
            create_features(rectified=False)[1],
            -create_features()[2],
            np.zeros(4096, np.float32),
        ]
    )
    codec = Codec(encoding, "zstd")
    expected = np.concatenate([round_trip(sample[None], codec) for sample in batch])
    np.testing.assert_allclose(round_trip(batch, codec), expected, rtol=1e-5)
