"""Both encrypted modes against real servers, through proxies that record every request."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import pytest

import salt_client
from salt_client.transport.grpc import GrpcTransport
from salt_common.encryption.seal import SEEDED_DTYPE
from salt_common.errors import (
    DecoderNotFoundError,
    InputError,
    LimitError,
    ModelMismatchError,
    SameServerError,
    ServerError,
)
from salt_common.protocol.encrypted import compute_key_id
from salt_common.protocol.generated import tail_pb2 as pb
from salt_common.utils.files import lock_directory
from salt_common.utils.paths import get_cache_directory
from salt_server.app import Server
from salt_server.auth.tokens import grant_token
from salt_server.config import ServerConfig
from salt_server.output_defenses import TopLogits
from salt_server.runtime.served_model import prepare_model
from tests.support.commands import run_command, wait_until, write_images
from tests.support.grants import connect_device
from tests.support.recording import record_traffic

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from salt_client.cli import main; main()"
ZERO_ITEM = bytes(SEEDED_DTYPE.itemsize)

requires_tenseal = pytest.mark.skipif(not find_spec("tenseal"), reason="TenSEAL has no wheel for Python 3.10")


@pytest.fixture(scope="module")
def affine_model(full_model):
    with lock_directory(get_cache_directory("exports")):
        return prepare_model(full_model, "flatten", device="cpu")


@contextmanager
def start_server(served_model, **options):
    with Server(served_model, ServerConfig("127.0.0.1:0", **options)) as server:
        yield str(server.address)


@pytest.fixture(scope="module")
def addresses(affine_model):
    with start_server(affine_model) as first_address, start_server(affine_model) as second_address:
        yield first_address, second_address


@pytest.fixture
def proxies(addresses):
    with ExitStack() as stack:
        yield [stack.enter_context(record_traffic(address)) for address in addresses]


@pytest.fixture(params=[pytest.param("ckks", marks=requires_tenseal), "shares"])
def mode_options(request, proxies):
    """The keywords of `Predictor` for a mode. After the test, no request may have had plain features."""
    yield {"encrypted": True} if request.param == "ckks" else {"second_server": proxies[1].address}
    assert not any(proxy.get_tensors("features") or proxy.datagram_features for proxy in proxies)


@pytest.fixture(scope="module")
def images(degraded_digits):
    return degraded_digits.test.images[:6]


@pytest.fixture(scope="module")
def adapter(addresses, degraded_digits, fast_recipe):
    recipe = replace(fast_recipe, epochs=1, transform=True, feature_statistics=True)
    with salt_client.connect(addresses[0]) as model:
        return salt_client.train(
            model, replace(degraded_digits, train=degraded_digits.train[:200]), recipe=recipe
        ).adapter


def assert_predictions_match(actual, expected):
    assert [(item.label, item.source) for item in actual] == [(item.label, "server") for item in expected]
    assert [item.probability for item in actual] == pytest.approx([item.probability for item in expected], abs=0.01)


@pytest.mark.parametrize("uses_adapter", [False, True])
def test_predictions_are_the_plain_ones(addresses, proxies, mode_options, images, adapter, uses_adapter):
    assert adapter.transform
    adapter = adapter if uses_adapter else None
    with salt_client.Predictor(addresses[0], adapter) as predictor:
        expected = predictor.predict_batch(images)
    with salt_client.Predictor(proxies[0].address, adapter, **mode_options) as predictor:
        proxies[0].failure_count = 3
        assert_predictions_match(list(predictor.predict_frames(images)), expected)
        with pytest.raises(InputError, match="unencrypted"):
            _ = predictor.tail_client


def test_encryption_does_not_bypass_a_logit_defense(affine_model, proxies, mode_options, images, monkeypatch):
    monkeypatch.setattr(affine_model.tail, "defenses", (TopLogits(1),))
    with (
        pytest.raises(InputError, match="--top-logits"),
        salt_client.Predictor(proxies[0].address, **mode_options) as predictor,
    ):
        predictor(images[0])


def test_fallback_probes_and_recovers_under_encryption(proxies, mode_options, images, adapter):
    with salt_client.Predictor(proxies[0].address, adapter, fallback=True, deadline=60, **mode_options) as predictor:
        assert predictor(images[0]).source == "server"
        proxies[0].failure_count = 2
        assert predictor(images[0]).source == "device"
        wait_until(lambda: predictor(images[0]).source == "server")


def test_datagrams_are_refused(proxies, mode_options):
    with pytest.raises(InputError, match="Omit --datagram"):
        salt_client.Predictor(partial(salt_client.connect, proxies[0].address, datagram=True), **mode_options)


def test_tail_that_is_not_affine_is_refused_with_a_split(proxy, mode_options):
    with pytest.raises(InputError, match=r"layer1 is not affine.\nStart the server with --split avgpool "):
        salt_client.Predictor(proxy.address, **mode_options)
    assert not proxy.get_tensors("features")


def test_adapter_of_an_earlier_split_is_refused(proxies, mode_options, training_result):
    with pytest.raises(InputError, match="train one with --split avgpool"):
        salt_client.Predictor(proxies[0].address, training_result.adapter, **mode_options)


def test_truncated_response_is_an_error(proxies, mode_options, images, monkeypatch):
    call_server = proxies[0].call_server

    async def truncate_response(method, request):
        response = await call_server(method, request)
        response.ClearField("share" if method == "ForwardShare" else "masks")
        return response

    with salt_client.Predictor(proxies[0].address, **mode_options) as predictor:
        monkeypatch.setattr(proxies[0], "call_server", truncate_response)
        with pytest.raises(ServerError, match="wrong shape or size"):
            predictor(images[0])


@requires_tenseal
def test_key_is_uploaded_once_to_each_replica(proxies, images, monkeypatch):
    with salt_client.Predictor(proxies[0].address, encrypted=True) as predictor:
        expected = predictor.predict_batch(images)
        assert [bool(request.public_key) for request in proxies[0].requests[-6:]] == [True] + 5 * [False]
        assert sorted(item.bytes_up // len(ZERO_ITEM) for item in expected) == [1, 1, 1, 1, 1, 2]
        proxies[0].clear()
        monkeypatch.setattr(proxies[0], "call_server", proxies[1].call_server)
        assert_predictions_match([predictor(image) for image in images[:2]], expected[:2])
        assert [bool(request.public_key) for request in proxies[0].requests] == [False, True, False]


def test_one_server_behind_two_addresses_is_refused(addresses, proxies):
    for second_address in (addresses[0], addresses[0].replace("127.0.0.1", "localhost"), proxies[0].address):
        with pytest.raises(SameServerError, match="same server"):
            salt_client.Predictor(addresses[0], second_server=second_address)
    assert not any(isinstance(request, pb.ForwardShareRequest) for request in proxies[0].requests)


def test_one_address_is_refused_whatever_ids_it_reports(proxies, monkeypatch):
    call_server = proxies[0].call_server

    async def randomize_id(method, request):
        response = await call_server(method, request)
        if method == "DescribeAffine":
            response.server_id = os.urandom(16)
        return response

    monkeypatch.setattr(proxies[0], "call_server", randomize_id)
    with pytest.raises(SameServerError):
        salt_client.Predictor(proxies[0].address, second_server=proxies[0].address.replace("127.0.0.1", "localhost"))


def test_load_balancer_that_switches_to_the_other_server_is_detected(proxies, images, monkeypatch):
    with salt_client.Predictor(proxies[0].address, second_server=proxies[1].address) as predictor:
        monkeypatch.setattr(proxies[1], "call_server", proxies[0].call_server)
        with pytest.raises(SameServerError):
            predictor.predict_batch(images[:1])


def test_second_server_with_another_fingerprint_is_refused(addresses, address):
    with pytest.raises(ModelMismatchError, match="split at layer1 with another fingerprint"):
        salt_client.Predictor(addresses[0], second_server=address)


def test_both_modes_together_are_refused(addresses):
    with pytest.raises(InputError, match="mutually exclusive"):
        salt_client.Predictor(addresses[0], encrypted=True, second_server=addresses[1])


@requires_tenseal
@pytest.mark.parametrize(
    ("fields", "error_type", "reason"),
    [
        ({"ciphertexts": b""}, InputError, "ciphertexts has 0 bytes"),
        ({"ciphertexts": 100 * ZERO_ITEM}, InputError, "Send 32,832"),
        ({"ciphertexts": b"\xff" * len(ZERO_ITEM)}, InputError, "ciphertexts has the coefficient"),
        ({"public_key": ZERO_ITEM[1:]}, InputError, "public_key has 32,831 bytes"),
        ({"public_key": b"\xff" * len(ZERO_ITEM)}, InputError, "public_key has the coefficient"),
        ({"key_id": b"other"}, InputError, "does not match"),
        ({"key_id": b"other", "public_key": b""}, DecoderNotFoundError, "Send public_key"),
        ({"fingerprint": "other"}, ModelMismatchError, "another model"),
    ],
)
def test_invalid_request_is_rejected_and_the_next_is_answered(addresses, fields, error_type, reason):
    with closing(GrpcTransport(addresses[0])) as transport:
        valid_fields = {
            "fingerprint": transport.model_info.fingerprint,
            "ciphertexts": ZERO_ITEM,
            "key_id": compute_key_id(ZERO_ITEM),
            "public_key": ZERO_ITEM,
        }
        with pytest.raises(error_type, match=reason):
            transport.send_with_retries("ForwardEncrypted", pb.ForwardEncryptedRequest(**valid_fields | fields))
        assert transport.send_with_retries("ForwardEncrypted", pb.ForwardEncryptedRequest(**valid_fields)).bodies


def test_share_of_another_size_is_rejected(addresses):
    with closing(GrpcTransport(addresses[0])) as transport, pytest.raises(InputError, match="Send 520"):
        request = pb.ForwardShareRequest(fingerprint=transport.model_info.fingerprint, share=bytes(512))
        transport.send_with_retries("ForwardShare", request)


def test_calls_count_toward_the_quota_and_the_usage(affine_model, mode_options, images, tmp_path):
    with start_server(affine_model, secure=True, state=tmp_path) as address:
        credentials = grant_token(tmp_path, "camera", scope="predict", daily_quota=2)
        with connect_device(address, credentials) as model, salt_client.Predictor(model, **mode_options) as predictor:
            bytes_up = sum(predictor(image).bytes_up for image in images[:2])
            with pytest.raises(LimitError, match="quota"):
                predictor(images[2])
    (usage,) = json.loads(run_command("salt-server", "usage", "--state", tmp_path, "--json").stdout)
    assert usage["prediction_samples"] == 2
    assert usage["bytes_up"] == (bytes_up // 2 if "second_server" in mode_options else bytes_up)


def test_command_needs_no_torch(addresses, proxies, mode_options, images, tmp_path):
    write_images(tmp_path, images)
    flags = ["--encrypted"] if "encrypted" in mode_options else ["--second-server", mode_options["second_server"]]
    arguments = ["predict", "--server", proxies[0].address, "--json", *flags, tmp_path]
    output = subprocess.run([sys.executable, "-c", WITHOUT_TORCH, *arguments], capture_output=True, check=True).stdout
    with salt_client.Predictor(addresses[0]) as predictor:
        expected = [prediction.label for prediction in predictor.predict_batch(images)]
    assert [json.loads(line)["label"] for line in output.splitlines()] == expected
