import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from salt_common.channel.drop_pattern import DropPattern
from salt_common.channel.interleaving import assign_packets, compute_packet_count
from salt_common.codecs.base import BUILT_IN_ENCODINGS, Codec
from salt_common.errors import InputError, LimitError
from salt_common.protocol import tensors
from salt_common.protocol.fragmentation import ReassemblyBuffer, fragment_features
from salt_common.protocol.generated import tail_pb2 as pb

HEADER = pb.FeatureFragment(request_id=2**63, deadline_microseconds=10**6, rescale=True)
codecs = st.builds(Codec, st.sampled_from(BUILT_IN_ENCODINGS), st.sampled_from(["none", "lz4", "zstd"]))


@given(codecs, st.sampled_from([1, 15, 17, 8192, 20_001]), st.randoms())
def test_any_subset_of_fragments_in_any_order_matches_the_tensor_message(codec, size, rng):
    sample = np.random.default_rng(size).standard_normal((1, size), np.float32)
    datagrams = list(fragment_features(sample, codec, HEADER))
    reassembly_buffer = ReassemblyBuffer(size)
    received_indices = rng.choices(range(len(datagrams)), k=len(datagrams))
    for index in received_indices:
        reassembly_buffer.add(pb.FeatureFragment.FromString(datagrams[index]))
    mask = np.isin(assign_packets(size, len(datagrams)), received_indices)
    expected = tensors.unpack(tensors.pack(sample, codec), [size], 1)[0]
    assert len(datagrams) >= min(size, 16)
    assert max(map(len, datagrams)) <= 1150
    assert reassembly_buffer.received_fraction == mask.mean()
    np.testing.assert_allclose(reassembly_buffer.get_features(rescale=True), expected * mask / mask.mean(), rtol=1e-6)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"index": 16}, r"index must be in \[0, 15\]"),
        ({"codec": pb.Codec(encoding=7)}, "encoding must be one of"),
        ({"codec": tensors.write_codec(Codec("int4"))}, "one encoding"),
        ({"codec": tensors.write_codec(Codec("int8", "zstd"))}, "not valid zstd"),
        ({"grids": b""}, "grids"),
        ({"grids": np.array([np.inf, 0], "<f4").tobytes()}, "NaN"),
        ({"payload": bytes(5)}, "4 bytes"),
    ],
)
def test_fragment_with_one_invalid_field_is_rejected(fields, reason):
    first, second, *_ = map(
        pb.FeatureFragment.FromString, fragment_features(np.ones(64, np.float32), Codec("int8"), HEADER)
    )

    def reassemble(fragment):
        reassembly_buffer = ReassemblyBuffer(64)
        reassembly_buffer.add(first)
        reassembly_buffer.add(fragment)
        return reassembly_buffer.get_features(rescale=False)

    assert reassemble(second).sum() == pytest.approx(8)
    valid_fields = {name: getattr(second, name) for name in ("index", "codec", "grids", "payload")}
    with pytest.raises(InputError, match=reason):
        reassemble(pb.FeatureFragment(**valid_fields | fields))


def test_interleaving_spreads_packets_over_channels_and_positions():
    dropped = assign_packets(8192, 16).reshape(128, 64) < 4
    assert dropped.mean() == 0.25
    assert 0.05 < dropped.mean(axis=1).min() < dropped.mean(axis=1).max() < 0.5
    assert 0.1 < dropped.mean(axis=0).min() < dropped.mean(axis=0).max() < 0.4


def test_features_too_large_for_datagrams_are_rejected():
    with pytest.raises(LimitError, match="later split"):
        compute_packet_count(2**21, bits_per_element=8)


@pytest.mark.parametrize(("rate", "burst", "expected_burst"), [(0.25, 0, 4 / 3), (0.25, 4, 4), (0.75, 1, 3)])
def test_packet_drops_have_the_expected_rate_and_burst_length(rate, burst, expected_burst):
    mask = DropPattern((rate,), 1, True, 500, burst).compute_mask((200, 1000))
    assignment = assign_packets(1000, 500)
    packet_mask = mask[:, np.argsort(assignment)[::2]]
    assert (mask == packet_mask[:, assignment]).all()
    assert 1 - packet_mask.mean() == pytest.approx(rate, abs=0.015)
    assert (~packet_mask).sum() / (packet_mask[:, :-1] & ~packet_mask[:, 1:]).sum() == pytest.approx(
        expected_burst, rel=0.06
    )


@pytest.mark.parametrize(("packet_count", "burst"), [(65, 0), (16, 0.5), (16, np.nan)])
def test_drops_out_of_range_are_rejected(packet_count, burst):
    with pytest.raises(InputError):
        DropPattern((0.5,), 1, True, packet_count, burst).compute_mask((1, 64))
