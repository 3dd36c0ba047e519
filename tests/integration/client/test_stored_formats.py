"""Damaged or oversized adapter directories and checkpoints are rejected with a clear error."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import salt_client
from salt_client.artifacts.serialization import save_adapter
from salt_client.training import format_1, settings
from salt_client.training.checkpoint import Checkpoint
from salt_common.errors import InputError

GOLDEN = Path(__file__).parents[2] / "golden" / "format-1"


@pytest.fixture(scope="module")
def train_with_checkpoint(address, fast_recipe):
    def run_training(path):
        with salt_client.connect(address) as model:
            recipe = replace(fast_recipe, epochs=1, width=16, **format_1.SIGNATURE_DEFAULTS)
            return salt_client.train(model, "digits", classes=["3", "5"], recipe=recipe, checkpoint=path)

    return run_training


@pytest.fixture(scope="module")
def original_checkpoint(train_with_checkpoint, tmp_path_factory):
    path = tmp_path_factory.mktemp("original") / "run.checkpoint"
    train_with_checkpoint(path)
    return path


@pytest.fixture
def checkpoint_path(original_checkpoint, tmp_path):
    return Path(shutil.copy(original_checkpoint, tmp_path))


def read_checkpoint(path):
    with safetensors.safe_open(path, "np") as file:
        return json.loads(file.metadata()["salt"]), safetensors.numpy.load(path.read_bytes())


def write_format_1_checkpoint(path, document, arrays):
    """Format 1 has no checksums, so only validation can detect a change."""
    document = {key: value for key, value in document.items() if key not in ("checksum", "sha256", "settings")}
    safetensors.numpy.save_file(arrays, path, {"salt": json.dumps(document | {"format": 1})})


def test_checkpoint_with_zeroed_range_is_rejected(checkpoint_path, train_with_checkpoint):
    content = checkpoint_path.read_bytes()
    checkpoint_path.write_bytes(content[:-16384] + bytes(8192) + content[-8192:])
    with pytest.raises(InputError, match=r"run\.checkpoint is damaged .*checksum"):
        train_with_checkpoint(checkpoint_path)


@pytest.mark.parametrize("name", ["learner/adapter.body.0.weight", "optimiser0/0/average"])
def test_format_1_checkpoint_with_renamed_tensor_is_rejected(name, checkpoint_path, train_with_checkpoint):
    document, arrays = read_checkpoint(checkpoint_path)
    arrays[f"{name}_renamed"] = arrays.pop(name)
    write_format_1_checkpoint(checkpoint_path, document, arrays)
    with pytest.raises(InputError, match=f"is damaged .*{name}"):
        train_with_checkpoint(checkpoint_path)


def test_checkpoint_with_renamed_setting_is_rejected(checkpoint_path, train_with_checkpoint):
    document, arrays = read_checkpoint(checkpoint_path)
    del document["identity"]["noise"]
    document["identity"]["noise_std"] = 2.0
    write_format_1_checkpoint(checkpoint_path, document, arrays)
    with pytest.raises(InputError, match="differs in noise, noise_std"):
        train_with_checkpoint(checkpoint_path)


def test_setting_added_after_format_1_is_compared_with_its_format_1_value(monkeypatch):
    path = GOLDEN / "private.checkpoint"
    document, _ = read_checkpoint(path)
    monkeypatch.setattr(format_1, "SIGNATURE_DEFAULTS", {"added": False})
    checkpoint = Checkpoint(path)
    checkpoint.verify_signature(document["identity"] | {"added": False})
    assert checkpoint.nonce == document["nonce"]
    with pytest.raises(InputError, match="differs in added"):
        checkpoint.verify_signature(document["identity"] | {"added": True})


def test_resumed_run_uses_stored_settings_after_rules_change(
    model, degraded_digits, fast_recipe, tmp_path, monkeypatch
):
    def interrupt(stage, *_):
        if stage == "Training":
            raise KeyboardInterrupt

    # Select the normalization, whatever this machine's demo model gains from it.
    monkeypatch.setattr("salt_client.training.baseline.is_significantly_better", lambda *_: True)
    dataset = degraded_digits.select(["3", "5"])
    recipe = replace(fast_recipe, epochs=1, width=8, normalize_contrast=True, fallback_to_baseline=False)
    expected = salt_client.train(model, dataset, recipe=recipe)
    with pytest.raises(KeyboardInterrupt):
        salt_client.train(model, dataset, recipe=recipe, checkpoint=tmp_path / "run", progress=interrupt)
    monkeypatch.setattr(settings, "SMALL_BATCH_SIZE", 7)
    monkeypatch.setattr(settings, "MAX_LEARNING_RATE", 1e-6)
    monkeypatch.setattr("salt_client.training.baseline.fit_contrast_normalization", lambda *_: None)
    resumed = salt_client.train(model, dataset, recipe=recipe, checkpoint=tmp_path / "run")
    assert resumed.adapter.training == expected.adapter.training
    assert resumed.adapter.preprocessing == expected.adapter.preprocessing != model.description.preprocessing
    np.testing.assert_equal(resumed.adapter.weights, expected.adapter.weights)


def test_checkpoint_with_oversized_header_is_rejected(tmp_path):
    path = tmp_path / "run.checkpoint"
    path.write_bytes((10**9).to_bytes(8, "little") + b"{}")
    with pytest.raises(InputError, match="header has 1,000,000,000 bytes, and the limit is"):
        Checkpoint(path)


def test_adapter_with_changed_setting_is_rejected(tmp_path):
    save_adapter(salt_client.load_adapter(GOLDEN / "private"), tmp_path)
    document = json.loads((tmp_path / "adapter.json").read_bytes())
    document["channel"]["noise"] = 0.0
    (tmp_path / "adapter.json").write_text(json.dumps(document))
    with pytest.raises(InputError, match=r"adapter\.json does not match its checksum"):
        salt_client.load_adapter(tmp_path)


@pytest.fixture
def format_1_directory(tmp_path):
    return shutil.copytree(GOLDEN / "selection", tmp_path / "adapter")


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [("architecture", "width", 10**9), ("architecture", "depth", 10**9), ("model", "feature_shape", [32768, 1, 1])],
)
def test_excessive_size_is_rejected_on_loading(format_1_directory, section, key, value):
    path = format_1_directory / "adapter.json"
    document = json.loads(path.read_bytes())
    document[section][key] = value
    path.write_text(json.dumps(document))
    with pytest.raises(InputError, match=f"is damaged .*{section}.{key}"):
        salt_client.load_adapter(format_1_directory)


@pytest.mark.parametrize(("name", "size"), [("adapter.json", (16 << 20) + 1), ("head.onnx", (1 << 30) + 1)])
def test_oversized_file_is_rejected(format_1_directory, name, size):
    os.truncate(format_1_directory / name, size)
    with pytest.raises(InputError, match=f"{name} .* limit"):
        salt_client.load_adapter(format_1_directory)


def test_json_with_too_many_values_is_rejected(format_1_directory):
    (format_1_directory / "adapter.json").write_text(json.dumps({"format": 1, "classes": [0] * 500_001}))
    with pytest.raises(InputError, match="limit of 500,000 values"):
        salt_client.load_adapter(format_1_directory)


def test_deeply_nested_json_is_rejected(format_1_directory):
    (format_1_directory / "adapter.json").write_text("[" * 1_000_000)
    with pytest.raises(InputError, match="not valid JSON"):
        salt_client.load_adapter(format_1_directory)


def test_device_file_in_adapter_is_rejected(format_1_directory):
    (format_1_directory / "head.onnx").unlink()
    (format_1_directory / "head.onnx").symlink_to(os.devnull)
    with pytest.raises(InputError, match=r"head\.onnx is not a regular file"):
        salt_client.load_adapter(format_1_directory)
