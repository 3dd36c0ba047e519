"""CKKS and secret sharing against NumPy, and what their messages reveal."""

from contextlib import suppress
from importlib.util import find_spec

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from salt_common.encryption import seal
from salt_common.encryption.ckks import CkksKeyPair, CkksMap, EncryptedOutputs, read_public_key
from salt_common.encryption.fixed_point import FixedPointMap
from salt_common.encryption.secret_sharing import (
    combine_shares,
    create_shares,
    multiply_share,
    read_output_share,
    read_share,
)
from salt_common.errors import InputError

requires_tenseal = pytest.mark.skipif(not find_spec("tenseal"), reason="TenSEAL has no wheel for Python 3.10")


def evaluate_with_shares(affine_map, inputs):
    encoding = affine_map.encoding
    results = (multiply_share(affine_map, read_share(share, encoding)) for share in create_shares(inputs))
    return combine_shares(*(read_output_share(result, encoding) for result in results))


def evaluate_with_ckks(affine_map, inputs):
    key_pair = CkksKeyPair(affine_map.encoding)
    ckks_map = CkksMap(affine_map)
    ciphertexts = ckks_map.read_ciphertexts(key_pair.encrypt_inputs(inputs))
    return key_pair.decrypt_outputs(ckks_map.multiply_ciphertexts(ciphertexts, read_public_key(key_pair.public_key)))


for_each_mode = pytest.mark.parametrize(
    "evaluate", [evaluate_with_shares, pytest.param(evaluate_with_ckks, marks=requires_tenseal)]
)


def create_problem(feature_count, class_count, scales=(1, 1, 1)):
    rng = np.random.default_rng(0)
    shapes = ((class_count, feature_count), class_count, feature_count)
    return [scale * rng.standard_normal(shape, np.float32) for scale, shape in zip(scales, shapes, strict=True)]


def assert_logits_match(evaluate, weight, bias, features):
    affine_map = FixedPointMap.quantize(weight, bias)
    inputs, output_scale = affine_map.encoding.normalize_features(features)
    weight, features = weight.astype(np.float64), features.astype(np.float64)
    magnitude = np.linalg.norm(weight, axis=1).max() * np.linalg.norm(features) + np.abs(bias).max()
    actual = evaluate(affine_map, inputs) * output_scale
    np.testing.assert_allclose(actual, weight @ features + bias, rtol=0, atol=2e-7 * magnitude + 1e-30)


@for_each_mode
@pytest.mark.parametrize("shape", [(512, 10), (2048, 1000), (9000, 3), (1, 5000)])
def test_logits_match_for_each_block_layout(evaluate, shape):
    assert_logits_match(evaluate, *create_problem(*shape))


@for_each_mode
@settings(max_examples=25)
@given(st.integers(1, 300), st.integers(2, 40), st.tuples(*[st.sampled_from([0, 1e-8, 1, 1e8])] * 3))
def test_logits_match_at_any_scale(evaluate, feature_count, class_count, scales):
    weight, bias, features = create_problem(feature_count, class_count, scales)
    assert_logits_match(evaluate, weight, bias, features if weight.any() else np.zeros_like(features))


@for_each_mode
def test_largest_possible_outputs_do_not_overflow(evaluate):
    row = np.full(64, 0.1249999, np.float32)  # its norm is just below a power of two
    assert_logits_match(evaluate, np.stack([row, -row]), np.zeros(2, np.float32), row)


def test_each_share_is_new_and_has_unbiased_bits():
    inputs = np.full(4096, 1 / 64)
    shares = [*create_shares(inputs), *create_shares(inputs)]
    assert len(set(shares)) == 4
    for share in shares:
        frequencies = np.unpackbits(np.frombuffer(share, np.uint8)).reshape(-1, 64).mean(axis=0)
        assert np.abs(frequencies - 0.5).max() < 0.06  # 7.7 standard deviations


@pytest.fixture(scope="module")
def ckks_parties():
    weight, bias, features = create_problem(64, 10)
    affine_map = FixedPointMap.quantize(weight, bias)
    key_pair = CkksKeyPair(affine_map.encoding)
    return key_pair, CkksMap(affine_map), affine_map.encoding.normalize_features(features)[0]


@requires_tenseal
def test_response_is_randomized_and_needs_the_secret_key(ckks_parties):
    key_pair, ckks_map, inputs = ckks_parties
    assert key_pair.encrypt_inputs(inputs) != key_pair.encrypt_inputs(inputs)
    arguments = (ckks_map.read_ciphertexts(key_pair.encrypt_inputs(inputs)), read_public_key(key_pair.public_key))
    first, second = (ckks_map.multiply_ciphertexts(*arguments) for _ in range(2))
    assert (np.frombuffer(first.masks, np.uint64) != np.frombuffer(second.masks, np.uint64)).all()
    expected = key_pair.decrypt_outputs(first)
    np.testing.assert_allclose(key_pair.decrypt_outputs(second), expected, atol=1e-8)
    assert np.abs(CkksKeyPair(ckks_map.encoding).decrypt_outputs(first) - expected).max() > 0.1


@requires_tenseal
@settings(max_examples=30)
@given(st.sampled_from([0, 1, seal.MODULUS - 1, seal.MODULUS, 2**64 - 1]), st.binary(min_size=64, max_size=64))
def test_any_coefficients_and_seed_are_evaluated_or_rejected(ckks_parties, coefficient, seed):
    key_pair, ckks_map, _ = ckks_parties
    polynomial = np.full(seal.DEGREE, coefficient, np.uint64).tobytes()
    outputs = []
    with suppress(InputError):
        item = polynomial + seed
        outputs.append(ckks_map.multiply_ciphertexts(ckks_map.read_ciphertexts(item), read_public_key(item)))
    with suppress(InputError):
        outputs.append(key_pair.decrypt_outputs(EncryptedOutputs(seed[:40], polynomial)))
    assert len(outputs) == {0: 1, 1: 2, seal.MODULUS - 1: 2}.get(coefficient, 0)
