"""Files and messages that commit 291e64a wrote must keep working. See golden/README.md."""

import hashlib
import json
import os
import shutil
import struct
import tarfile
from pathlib import Path

import grpc
import numpy as np
import pytest
import safetensors.numpy
import torch

import salt_client
from tests.golden import internals
from tests.golden.replay import TIMEOUT_SECONDS, exchange_datagrams, parse_fields

GOLDEN = Path(__file__).parent / "golden" / "format-1"


def read_json(path):
    return json.loads(path.read_bytes())


def read_checkpoint(path):
    """Return the metadata and the tensors."""
    with safetensors.safe_open(path, "np") as file:
        return json.loads(file.metadata()["salt"]), safetensors.numpy.load(path.read_bytes())


EXPECTED = read_json(GOLDEN / "expected.json")
CREDENTIALS = read_json(GOLDEN / "credentials.json")
with np.load(GOLDEN / "arrays.npz") as archive:
    ARRAYS = dict(archive)
ADAPTER_NAMES = list(EXPECTED["adapters"])
CALL_NAMES = [name.removesuffix("/values") for name in ARRAYS if name.endswith("/values") and name.count("/") == 2]
CHECKPOINT_METADATA, CHECKPOINT_TENSORS = read_checkpoint(GOLDEN / "partial.checkpoint")


def flatten_json(value, path=()):
    """Map the path of each leaf of nested dictionaries to its value."""
    if not isinstance(value, dict):
        return {path: value}
    return {key: leaf for name in value for key, leaf in flatten_json(value[name], (*path, name)).items()}


def assert_contains(actual, expected):
    """Assert that `actual` has every key and value of `expected`, at any depth. Added keys are allowed."""
    actual_leaves, expected_leaves = flatten_json(actual), flatten_json(expected)
    assert {path: actual_leaves.get(path, "MISSING") for path in expected_leaves} == expected_leaves


def assert_contains_keys(actual, expected):
    assert not flatten_json(expected).keys() - flatten_json(actual).keys()


def assert_predictions_match(actual, expected):
    assert [prediction["label"] for prediction in actual] == [prediction["label"] for prediction in expected]
    errors = [abs(left["probability"] - right["probability"]) for left, right in zip(actual, expected, strict=True)]
    # Another CPU can round a feature to the next quantization level, which affects the odd image only.
    assert np.quantile(errors, 0.75) < 1e-3
    assert max(errors) < 0.04


def assert_tensor_matches(message, expected):
    """Compare a serialized Tensor that the server computed, allowing for fp16 and for a few flipped gradient codes."""
    actual = internals.decode_tensor(message, expected.shape)
    assert np.isclose(actual, expected, rtol=0.01, atol=1e-3 * np.abs(expected).max()).mean() > 0.99


def assert_same_tensors(actual_path, expected_path):
    actual = safetensors.numpy.load_file(actual_path)
    for name, expected in safetensors.numpy.load_file(expected_path).items():
        np.testing.assert_array_equal(actual[name], expected, err_msg=name)


def change_value(value):
    """Return another JSON value of the same type, or a number for None."""
    if isinstance(value, dict):
        return value | {"gradient": value["gradient"] | {"encoding": "fp16"}}
    if isinstance(value, bool):
        return not value
    return value[::-1] if isinstance(value, str | list) else (value or 0) + 1


def decode_float(bits):
    return struct.unpack("<f", struct.pack("<I", bits))[0]


def get_message(name):
    return ARRAYS[name].tobytes()


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """A writable copy of the golden files, with the archives extracted."""
    directory = shutil.copytree(GOLDEN, tmp_path_factory.mktemp("golden") / "files")
    for path in GOLDEN.glob("*.tar.gz"):
        with tarfile.open(path) as file:
            file.extractall(directory, filter="data")
    return directory


@pytest.fixture(scope="module")
def server_address(workspace):
    """A server with the golden model, certificate and token store. fp32 on the CPU gives the same results anywhere."""
    model_options = ("--model", workspace / "model", "--split", "maxpool", "--device", "cpu", "--fp32")
    access_options = ("--secure", "--state", workspace / "state", "--datagram")
    environment = os.environ | {"SALT_CACHE": str(workspace / "cache")}
    with internals.start_server(*model_options, *access_options, env=environment) as process:
        yield process.address
        process.terminate()  # a killed server leaks a semaphore, and Python warns about it
        process.wait(TIMEOUT_SECONDS)


@pytest.fixture
def credentials_path(server_address, tmp_path, monkeypatch):
    """The golden credentials in a config directory as 291e64a laid it out, beside the golden noise key."""
    config_directory = tmp_path / "config"
    path = config_directory / EXPECTED["credentials_path"].format(port=server_address.rpartition(":")[2])
    path.parent.mkdir(parents=True)
    shutil.copy(GOLDEN / "credentials.json", path)
    shutil.copy(GOLDEN / "noise.json", config_directory)
    monkeypatch.setenv("SALT_CONFIG", str(config_directory))
    return path


@pytest.fixture
def connect_client(server_address, credentials_path):
    return lambda **options: salt_client.connect(server_address, device="cpu", **options)


@pytest.fixture
def resume_training(connect_client, workspace):
    def train_from(checkpoint_path, **channel_options):
        recipe = internals.create_checkpoint_recipe()
        with connect_client(channel=salt_client.Channel(**channel_options)) as model:
            data = str(workspace / "images" / "data")
            return salt_client.train(model, data, recipe=recipe, seed=7, checkpoint=checkpoint_path)

    return train_from


@pytest.fixture(scope="module")
def call_server(server_address):
    """Send a serialized request to a method, and return the fields of the response by number."""
    tls = grpc.ssl_channel_credentials(CREDENTIALS["authority"].encode())
    options = [("grpc.ssl_target_name_override", CREDENTIALS["server_name"]), ("grpc.enable_http_proxy", 0)]
    metadata = [("authorization", f"Bearer {CREDENTIALS['token']}")]
    with grpc.secure_channel(server_address, tls, options) as channel:
        yield lambda method, request: parse_fields(
            channel.unary_unary(f"/salt.v1.Tail/{method}")(request, timeout=TIMEOUT_SECONDS, metadata=metadata)
        )


def test_golden_files_are_unchanged():
    checksums = read_json(GOLDEN / "checksums.json")
    assert {name: hashlib.sha256((GOLDEN / name).read_bytes()).hexdigest() for name in checksums} == checksums


@pytest.mark.parametrize("name", ADAPTER_NAMES)
def test_adapter_gives_recorded_predictions(name, connect_client, workspace):
    expected = EXPECTED["adapters"][name]["predictions"]
    with connect_client() as model:
        predictor = salt_client.Predictor(model, salt_client.load_adapter(GOLDEN / name))
        predictions = [predictor(workspace / "images" / "unseen" / file_name) for file_name in expected]
    actual = [{"label": prediction.label, "probability": prediction.probability} for prediction in predictions]
    assert_predictions_match(actual, list(expected.values()))


def test_export_gives_recorded_predictions_from_cli(server_address, credentials_path, workspace):
    expected = EXPECTED["adapters"]["export"]["predictions"]
    paths = [workspace / "images" / "unseen" / file_name for file_name in expected]
    options = ("--server", server_address, "--adapter", GOLDEN / "export", "--device", "cpu", "--json")
    process = internals.run_command("salt-client", "predict", *options, *paths)
    assert process.returncode == 0, process.stderr
    assert_predictions_match([json.loads(line) for line in process.stdout.splitlines()], list(expected.values()))


@pytest.mark.parametrize("name", ADAPTER_NAMES)
def test_evaluation_excludes_images_that_adapter_was_trained_on(name, connect_client, workspace):
    data = str(workspace / "images" / "data" / "train")
    with connect_client() as model:
        evaluation = salt_client.evaluate(model, data, salt_client.load_adapter(GOLDEN / name))
    expected = EXPECTED["adapters"][name]["evaluation"]
    assert evaluation.samples == expected["samples"]
    assert evaluation.accuracy == pytest.approx(expected["accuracy"], abs=1.5 / expected["samples"])


@pytest.mark.parametrize("name", ADAPTER_NAMES)
def test_saved_adapter_keeps_golden_fields(name, tmp_path):
    internals.rewrite_adapter(GOLDEN / name, tmp_path / name)
    actual, expected = (read_json(root / name / "adapter.json") for root in (tmp_path, GOLDEN))
    assert_contains_keys(actual, expected)
    del expected["format"], expected["sha256"]["adapter.safetensors"]
    assert_contains(actual, expected)
    assert_same_tensors(tmp_path / name / "adapter.safetensors", GOLDEN / name / "adapter.safetensors")


def test_checkpoint_resumes_to_recorded_result(resume_training, tmp_path):
    path = Path(shutil.copy(GOLDEN / "partial.checkpoint", tmp_path))
    resume_training(path, loss_rate=0.1).save(tmp_path / "adapter")

    metadata, tensors = read_checkpoint(path)
    assert_contains_keys(metadata, CHECKPOINT_METADATA)
    assert_contains(metadata, {key: CHECKPOINT_METADATA[key] for key in ("identity", "choices")})
    assert tensors.keys() >= CHECKPOINT_TENSORS.keys()
    # A run that restarted would reach the same weights, but not with the same step timings.
    golden_steps = CHECKPOINT_TENSORS["run/steps"]
    np.testing.assert_array_equal(tensors["run/steps"][: len(golden_steps), : golden_steps.shape[1]], golden_steps)

    assert metadata["samples"] == EXPECTED["resumed_run"]["samples"]
    for actual, expected in zip(metadata["history"], EXPECTED["resumed_run"]["history"], strict=True):
        assert_contains_keys(actual, expected)
        assert actual["training_loss"] == pytest.approx(expected["training_loss"], abs=2e-3)
        assert actual["validation_loss"] == pytest.approx(expected["validation_loss"], abs=2e-3)
    for name, initial in CHECKPOINT_TENSORS.items():
        if name.startswith("learner/"):
            expected = ARRAYS[f"resumed/{name}"]
            assert np.linalg.norm(tensors[name] - expected) <= 0.05 * np.linalg.norm(expected - initial), name
    assert_contains_keys(read_json(tmp_path / "adapter/adapter.json"), read_json(GOLDEN / "linear/adapter.json"))


@pytest.mark.parametrize("key", CHECKPOINT_METADATA["identity"])
def test_checkpoint_with_different_identity_is_rejected(key, resume_training, tmp_path):
    """A key that the reader no longer compared would let a run resume with other settings."""
    value = CHECKPOINT_METADATA["identity"][key]
    metadata = CHECKPOINT_METADATA | {"identity": CHECKPOINT_METADATA["identity"] | {key: change_value(value)}}
    path = tmp_path / "changed.checkpoint"
    safetensors.numpy.save_file(CHECKPOINT_TENSORS, path, {"salt": json.dumps(metadata)})
    with pytest.raises(salt_client.SaltError, match=path.name):
        resume_training(path, loss_rate=0.1)


def test_private_checkpoint_keeps_its_nonce(resume_training, tmp_path):
    path = Path(shutil.copy(GOLDEN / "private.checkpoint", tmp_path))
    expected_nonce = read_checkpoint(path)[0]["nonce"]
    resume_training(path, noise=0.02).save(tmp_path / "adapter")
    assert read_json(tmp_path / "adapter" / "adapter.json")["nonce"] == expected_nonce


def test_model_directory_gives_recorded_logits(connect_client):
    with connect_client(codecs=salt_client.EXACT) as model:
        logits = model.tail(model.head(torch.from_numpy(ARRAYS["inputs"])))
    np.testing.assert_allclose(logits, EXPECTED["logits"], atol=1e-3)


def test_saved_model_keeps_golden_fields(workspace, tmp_path):
    internals.rewrite_model(workspace / "model", tmp_path / "model")
    assert_contains(read_json(tmp_path / "model/config.json"), read_json(workspace / "model/config.json"))
    assert_same_tensors(tmp_path / "model/model.safetensors", workspace / "model/model.safetensors")


@pytest.mark.parametrize("split", EXPECTED["fingerprints"])
def test_fingerprint_is_unchanged(split, workspace):
    assert internals.compute_fingerprint(workspace / "model", split) == EXPECTED["fingerprints"][split]


def test_login_stores_golden_credentials(server_address, credentials_path):
    credentials_path.unlink()
    with pytest.raises(salt_client.SaltError):
        salt_client.connect(server_address)
    salt_client.login(server_address, GOLDEN / "credentials.json")
    assert_contains(read_json(credentials_path), CREDENTIALS)


def test_grant_extends_golden_token_store(tmp_path):
    state_directory = shutil.copytree(GOLDEN / "state", tmp_path / "state")
    process = internals.run_command("salt-server", "grant", "second-device", "--state", state_directory)
    assert process.returncode == 0, process.stderr
    credentials = json.loads(process.stdout)
    assert_contains(credentials, CREDENTIALS | {"token": credentials["token"]})
    devices = read_json(state_directory / "tokens.json")["devices"]
    assert devices.keys() == {"test-device", "second-device"}

    process = internals.run_command("salt-server", "revoke", "test-device", "--state", state_directory)
    assert process.returncode == 0, process.stderr
    assert read_json(state_directory / "tokens.json")["devices"].keys() == {"second-device"}


@pytest.mark.parametrize("record", EXPECTED["noise"], ids=lambda record: "-".join(record["channel"]))
def test_noise_key_gives_recorded_noise(record, connect_client):
    with connect_client(channel=salt_client.Channel(**record["channel"]), codecs=salt_client.EXACT) as model:
        logits = model.tail(torch.from_numpy(ARRAYS["features"]))
    np.testing.assert_allclose(logits, record["logits"], atol=1e-3)


def test_new_noise_key_has_golden_fields(connect_client):
    path = Path(os.environ["SALT_CONFIG"], "noise.json")
    path.unlink()
    with connect_client(channel=salt_client.Channel(noise=0.5)) as model:
        model.tail(torch.from_numpy(ARRAYS["features"]))
    assert_contains_keys(read_json(path), read_json(GOLDEN / "noise.json"))


@pytest.mark.parametrize("vector", EXPECTED["prf_vectors"], ids=lambda vector: vector["label"])
def test_prf_gives_recorded_outputs(vector):
    count = len(vector["outputs"][0])
    outputs = internals.compute_prf(vector["key"].encode(), vector["inputs"], vector["label"], count)
    assert outputs.tolist() == vector["outputs"]


def test_server_describes_model_with_golden_field_numbers(call_server):
    actual = call_server("Describe", get_message("Describe/default/request"))
    expected = parse_fields(get_message("Describe/default/response"))
    preprocessing_field, head_sha256_field = 6, 10
    head = call_server("FetchHead", get_message("FetchHead/default/request"))[1]
    assert actual[head_sha256_field] == hashlib.sha256(head).hexdigest().encode()
    del expected[head_sha256_field]  # depends on the ONNX exporter's version
    assert_contains(parse_fields(actual[preprocessing_field]), parse_fields(expected.pop(preprocessing_field)))
    assert_contains(actual, expected)


@pytest.mark.parametrize("name", CALL_NAMES)
def test_golden_response_decodes_to_recorded_values(name):
    expected = ARRAYS[f"{name}/values"]
    actual = internals.decode_tensor(parse_fields(get_message(f"{name}/response"))[1], expected.shape)
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize("name", CALL_NAMES)
def test_server_answers_golden_request(name, call_server):
    method, request = name.partition("/")[0], get_message(f"{name}/request")
    if name == "Backward/ticket":
        ticket = call_server("Forward", get_message("Forward/ticket/request"))[2]
        request += bytes([2 << 3 | 2, len(ticket)]) + ticket  # the last value of field 2 replaces the recorded one
    response = call_server(method, request)
    assert_tensor_matches(response[1], ARRAYS[f"{name}/values"])
    if name == "Backward/labels":
        expected_loss = decode_float(parse_fields(get_message(f"{name}/response"))[2])
        assert decode_float(response[2]) == pytest.approx(expected_loss, abs=1e-3)


def test_server_answers_golden_datagrams(server_address):
    fragments = [get_message(name) for name in ARRAYS if name.startswith("datagram/slices/")]
    actual = parse_fields(exchange_datagrams(server_address, CREDENTIALS, get_message("datagram/hello"), fragments))
    expected = parse_fields(get_message("datagram/response"))
    actual_answer, expected_answer = parse_fields(actual.pop(4)), parse_fields(expected.pop(4))
    assert_contains(actual, expected)
    assert actual_answer[2] == expected_answer[2]  # the fraction received
    assert_tensor_matches(actual_answer[1], ARRAYS["datagram/values"])
