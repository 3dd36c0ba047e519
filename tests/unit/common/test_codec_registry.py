"""The checks that surround a custom codec: its registration, its payload sizes and its decoding errors."""

import numpy as np
import pytest

from salt_common.channel.drop_pattern import DropPattern
from salt_common.codecs.base import CODECS, Codec, FeatureCodec, register_codec
from salt_common.codecs.compression import COMPRESSIONS, compress
from salt_common.errors import InputError, LimitError
from salt_common.protocol import tensors
from salt_common.protocol.fragmentation import fragment_features
from salt_common.protocol.generated import tail_pb2 as pb

LONGEST_NAME = "x" * 24


class TrimmingCodec(FeatureCodec):
    """Sends float32 values without the trailing zero bytes."""

    bits_per_element = 32
    is_variable_length = True

    def encode(self, values):
        return values.tobytes().rstrip(b"\0")

    def decode(self, payload, shape):
        return np.frombuffer(payload.ljust(4 * shape[0] * shape[1], b"\0"), np.float32).reshape(shape)


@pytest.fixture
def create_codec():
    """A function that registers a subclass of TrimmingCodec with the given attributes, and returns its `Codec`."""

    def register_subclass(compression="none", **attributes):
        register_codec(LONGEST_NAME)(type("CustomCodec", (TrimmingCodec,), attributes))
        return Codec(LONGEST_NAME, compression)

    yield register_subclass
    CODECS.unregister(LONGEST_NAME)


@pytest.mark.parametrize(
    ("name", "bits", "reason"),
    [("int8", 8, "already registered"), ("x" * 25, 8, "name must match"), ("wide", 64, "bits_per_element must be")],
)
def test_invalid_registration_is_rejected(name, bits, reason):
    with pytest.raises(InputError, match=reason):
        register_codec(name)(type("CustomCodec", (TrimmingCodec,), {"bits_per_element": bits}))


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_variable_length_payload_may_be_shorter_than_its_bound_but_not_longer(create_codec, compression):
    codec = create_codec(compression)
    batch = np.zeros((2, 100), np.float32)
    batch[0] = 1
    tensor = tensors.pack(batch, codec)
    assert len(tensor.payload) <= batch.nbytes / 2
    np.testing.assert_array_equal(tensors.unpack(tensor, [100], 2), batch)
    tensor.payload = compress(bytes(batch.nbytes + 1), compression, has_small_codes=False)
    with pytest.raises(InputError, match="at most 800 bytes"):
        tensors.unpack(tensor, [100], 2)


def test_payload_of_undeclared_size_is_rejected_by_the_sender(create_codec):
    with pytest.raises(InputError, match="must have at most 4 bytes, got 16"):
        tensors.pack(np.ones((1, 4), np.float32), create_codec(bits_per_element=8))


@pytest.mark.parametrize("decode", [lambda *_: {}["key"], lambda *_: np.zeros(5)], ids=["exception", "wrong shape"])
def test_decoding_failure_is_an_input_error(create_codec, decode):
    tensor = tensors.pack(np.ones((1, 4), np.float32), create_codec(decode=decode))
    with pytest.raises(InputError, match=f"not valid {LONGEST_NAME} data"):
        tensors.unpack(tensor, [4], 1)


def test_codec_is_not_called_if_all_elements_are_dropped(create_codec):
    codec = create_codec(encode=None, decode=None)
    tensor = tensors.pack(np.ones((1, 4), np.float32), codec, [DropPattern((1.0,), seed=0, rescale=True)])
    assert not tensors.unpack(tensor, [4], 1).any()


def test_fragments_fit_a_datagram_with_the_longest_name(create_codec):
    header = pb.FeatureFragment(request_id=2**63, deadline_microseconds=10**6, rescale=True)
    datagrams = list(fragment_features(np.ones(270 * 200, np.float32), create_codec(), header))
    assert 1080 < max(map(len, datagrams)) <= 1150


def test_fragment_that_exceeds_a_datagram_is_rejected(create_codec):
    codec = create_codec(bits_per_element=8, get_payload_size=lambda _, element_count: 4 * element_count)
    with pytest.raises(LimitError, match="bits_per_element"):
        list(fragment_features(np.ones(20_000, np.float32), codec, pb.FeatureFragment()))
