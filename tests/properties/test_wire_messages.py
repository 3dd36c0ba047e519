"""Properties of tensor and fragment parsing. Each input is a valid message, which must decode, and a corrupted copy."""

import functools
import itertools

import numpy as np
from google.protobuf.message import DecodeError
from hypothesis import event, given
from hypothesis import strategies as st

from salt_common.channel.drop_pattern import DropPattern
from salt_common.codecs.base import BUILT_IN_ENCODINGS, Codec
from salt_common.codecs.compression import COMPRESSIONS
from salt_common.errors import InputError, LimitError
from salt_common.protocol import tensors
from salt_common.protocol.fragmentation import ReassemblyBuffer, fragment_features
from salt_common.protocol.generated import tail_pb2 as pb

MAX_BATCH_SIZE = 4
CODECS = [Codec(*pair) for pair in itertools.product(BUILT_IN_ENCODINGS, COMPRESSIONS)]
DROPS = [(), (DropPattern((0.3,), 1, True),), (DropPattern((0.5,), 2, False, 4, 2.0), DropPattern((0.1, 0.9), 3, True))]
TENSOR_CASES = list(itertools.product(CODECS, (1, 7, 300), DROPS[:2])) + [(codec, 37, DROPS[2]) for codec in CODECS]
FRAGMENT_CASES = list(itertools.product(CODECS, (1, 17, 2000)))

EDIT_SIZE = 6
edits = st.binary(min_size=3 * EDIT_SIZE, max_size=3 * EDIT_SIZE)  # a single fixed-size value is cheap to generate


def corrupt_message(content, edits):
    """Apply up to three edits. Each is an offset, a mode, and four bytes of which a prefix is inserted."""
    content = bytearray(content)
    for index in range(1 + edits[-1] % 3):
        offset, mode, *data = edits[index * EDIT_SIZE : (index + 1) * EDIT_SIZE]
        inserted = data[: 1 + (mode >> 6)]
        # The header is at the start and the drops at the end. Three edits in four keep the length, so more parse.
        start = (offset if mode & 1 else ~offset) % (len(content) + 1)
        removed_count = len(inserted) if mode & 6 else mode >> 3 & 7
        content[start : start + removed_count] = inserted
    return bytes(content)


def create_features(sample_count, size):
    """Return features that are sparse enough to compress."""
    return np.maximum(np.random.default_rng(size).standard_normal((sample_count, size), np.float32) - 1, 0)


@functools.cache
def create_tensor(codec, size, drops):
    content = tensors.pack(create_features(2, size), codec, drops).SerializeToString()
    assert tensors.unpack(pb.Tensor.FromString(content), [size], MAX_BATCH_SIZE).shape == (2, size)
    return content


@functools.cache
def create_fragments(codec, size):
    sample = create_features(1, size)
    datagrams = list(
        fragment_features(sample, codec, pb.FeatureFragment(request_id=1, deadline_microseconds=20_000, rescale=True))
    )
    reassembly_buffer = ReassemblyBuffer(size)
    for datagram in datagrams:
        reassembly_buffer.add(pb.FeatureFragment.FromString(datagram))
    np.testing.assert_array_equal(
        reassembly_buffer.get_features(True), tensors.unpack(tensors.pack(sample, codec), [size], 1)[0]
    )
    return datagrams


def decode_or_reject(decode):
    try:
        return decode()
    except (DecodeError, InputError, LimitError):
        return None


@given(st.sampled_from(TENSOR_CASES), edits)
def test_corrupted_tensor_is_rejected_or_decodes_to_finite_values_on_both_paths(case, edits):
    size = case[1]
    content = corrupt_message(create_tensor(*case), edits)
    values = decode_or_reject(lambda: tensors.unpack(pb.Tensor.FromString(content), [size], MAX_BATCH_SIZE))
    deferred = decode_or_reject(lambda: tensors.unpack_quantized(pb.Tensor.FromString(content), [size], MAX_BATCH_SIZE))
    event("rejected" if values is None else "decoded")
    assert (values is None) == (deferred is None)
    if values is not None:
        assert 1 <= len(values) <= MAX_BATCH_SIZE
        assert values.shape[1:] == (size,)
        assert np.isfinite(values).all()
        assert np.array_equal(deferred.to_floats(), values)


@given(st.sampled_from(FRAGMENT_CASES), st.booleans(), edits)
def test_corrupted_fragment_is_rejected_or_fills_only_one_packet(case, is_first, edits):
    size = case[1]
    datagrams = create_fragments(*case)
    messages = [corrupt_message(datagrams[-1], edits), datagrams[0]]
    reassembly_buffer = ReassemblyBuffer(size)

    def reassemble():
        for message in messages if is_first else reversed(messages):
            reassembly_buffer.add(pb.FeatureFragment.FromString(message))
        return reassembly_buffer.get_features(rescale=True)

    values = decode_or_reject(reassemble)
    event("rejected" if values is None else "decoded")
    if values is not None:
        assert values.shape == (size,)
        assert np.isfinite(values).all()
        assert (
            np.count_nonzero(values)
            <= round(reassembly_buffer.received_fraction * size)
            <= 2 * -(-size // len(datagrams))
        )
