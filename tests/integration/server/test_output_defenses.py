"""Output defenses coarsen what every kind of call returns, and leave gradient verification working."""

import hashlib
import logging
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import salt_client
from salt_client.remote.backend import CallOptions
from salt_server.model_config import ModelOptions
from salt_server.output_defenses import (
    OneBitGradients,
    RoundedLogits,
    TopLogits,
    create_output_defenses,
    derive_fingerprint,
)
from tests.support.commands import assert_short_error, run_command, start_server_process
from tests.support.decoders import create_decoder

FEATURES = np.random.default_rng(0).random((8, 32, 8, 8), np.float32)


def count_distinct_values(batch):
    return {len(np.unique(row)) for row in batch}


@settings(max_examples=30)
@given(arrays(np.float32, (3, 5), elements=st.floats(-100, 100, width=32)), st.integers(1, 6), st.floats(0.01, 1000))
def test_logit_defenses_keep_the_prediction(logits, count, step):
    for defense in (TopLogits(count), RoundedLogits(step)):
        result = defense.apply(logits)
        assert result.dtype == np.float32
        np.testing.assert_allclose(
            np.take_along_axis(logits, result.argmax(1)[:, None], 1)[:, 0], logits.max(1), atol=1e-4
        )
    assert max(count_distinct_values(TopLogits(count).apply(logits))) <= count + 1


def test_options_select_the_defenses():
    assert create_output_defenses(ModelOptions()) == ()
    options = ModelOptions(top_logits=2, logit_step=0.5, one_bit_gradients=True)
    assert create_output_defenses(options) == (TopLogits(2), RoundedLogits(0.5), OneBitGradients())


def test_only_logit_defenses_change_the_fingerprint():
    """Adapters store it, so the derivation must not change."""
    assert derive_fingerprint("0123abcd", [OneBitGradients()]) == "0123abcd"
    expected = hashlib.sha256(b"0123abcd count=1.0 step=2.0").hexdigest()[:8]
    assert derive_fingerprint("0123abcd", [TopLogits(1), RoundedLogits(2), OneBitGradients()]) == expected


def test_served_outputs_are_coarse_and_raise_no_alarm(model_directory, served_model, caplog):
    options = ("--split", "layer1", "--top-logits", 1, "--logit-step", 2, "--one-bit-gradients")
    exact_logits = served_model.tail.predict(FEATURES, exact=True)
    with (
        start_server_process("--model", model_directory, *options) as server,
        salt_client.connect(server.address, codecs=salt_client.EXACT, check_gradients=True) as model,
    ):
        assert not set(model.description.fingerprints) & set(served_model.description.fingerprints)
        client = replace(model.tail_client, verifier=None)
        for features in (FEATURES, FEATURES[:1]):  # a single sample joins a dynamic batch
            logits = client.compute_logits(features)
            assert count_distinct_values(logits) == {2}
            np.testing.assert_array_equal(logits.argmax(1), exact_logits[: len(features)].argmax(1))
            np.testing.assert_array_equal(logits.min(1) % 2, 0)
        _, gradient = client.compute_loss_gradient(FEATURES, np.arange(8), CallOptions())
        assert count_distinct_values(gradient) == {2}

        decoder = create_decoder(FEATURES.shape[1:])
        latent_client = replace(client, transport=client.transport.with_decoder(decoder))
        coefficients = np.ones((2, *decoder.latent_shape), np.float32)
        logits, call = latent_client.forward(coefficients, CallOptions(requires_grad=True))
        assert count_distinct_values(latent_client.backward(call, logits)) == {2}

        with caplog.at_level(logging.WARNING):
            for _ in range(4):
                model.tail.cross_entropy(torch.from_numpy(FEATURES).requires_grad_(), torch.arange(8)).backward()
            model.tail_client.verify_pending_gradients()
    assert caplog.text.count("one-bit gradients") == 1


@pytest.mark.parametrize(("option", "value"), [("--top-logits", "0"), ("--logit-step", "nan")])
def test_invalid_option_gets_a_short_error(option, value):
    assert_short_error(run_command("salt-server", "serve", option, value), "must be", value)
