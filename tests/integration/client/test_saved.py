"""Saving, loading and exporting an adapter."""

import json
import subprocess
import sys

import pytest

import salt_client
from salt_common.errors import InputError, ModelMismatchError
from salt_server.app import Server
from salt_server.config import ServerConfig
from salt_server.runtime.served_model import prepare_model
from tests.support.commands import write_images

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from salt_client.cli import main; main()"


@pytest.fixture
def directory(training_result, tmp_path):
    training_result.save(tmp_path / "adapter")
    return tmp_path / "adapter"


def test_saved_adapter_scores_as_it_did_in_training(model, directory, training_result, degraded_digits):
    evaluation = salt_client.evaluate(model, degraded_digits, salt_client.load_adapter(directory))
    assert (evaluation.accuracy, evaluation.samples, evaluation.loss_rate) == (
        training_result.accuracy.adapted,
        450,
        0.25,
    )
    assert salt_client.evaluate(model, degraded_digits, loss_rate=0.25).accuracy == training_result.accuracy.original


def test_adapter_is_overwritten_only_when_asked(directory, training_result):
    with pytest.raises(InputError, match="--overwrite"):
        training_result.save(directory)
    training_result.save(directory, overwrite=True)
    assert [path.name for path in directory.parent.iterdir()] == ["adapter"]


def test_adapter_for_a_later_split_is_refused(full_model, directory):
    with (
        Server(prepare_model(full_model, "maxpool"), ServerConfig("127.0.0.1:0")) as server,
        salt_client.connect(str(server.address)) as model,
        pytest.raises(ModelMismatchError, match="--split layer1"),
    ):
        salt_client.Predictor(model, salt_client.load_adapter(directory))


@pytest.mark.parametrize(
    ("name", "corrupt", "reason"),
    [
        ("adapter.json", lambda data: data.replace(b'"format": 2', b'"format": 3'), "Upgrade"),
        ("adapter.json", lambda data: data.replace(b'"format": 2', b'"format": 1'), "checksum"),
        ("adapter.json", lambda data: data.replace(b'"loss_rate": 0.25', b'"loss_rate": 0.35'), "checksum"),
        ("adapter.json", lambda data: data.replace(b'"channel"', b'"canal"'), "damaged"),
        ("adapter.json", lambda data: data[:50], "not valid JSON"),
        ("adapter.safetensors", lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
    ],
)
def test_damaged_directory_is_refused(directory, name, corrupt, reason):
    (directory / name).write_bytes(corrupt((directory / name).read_bytes()))
    with pytest.raises(InputError, match=reason):
        salt_client.load_adapter(directory)


def test_export_predicts_the_same_with_no_torch(address, model, directory, degraded_digits, tmp_path):
    def run_predict(adapter):
        arguments = ["predict", "--server", address, "--adapter", adapter, "--json", tmp_path / "new"]
        return subprocess.run([sys.executable, "-c", WITHOUT_TORCH, *arguments], capture_output=True, text=True)

    saved = salt_client.load_adapter(directory)
    salt_client.export(saved, tmp_path / "exported")
    write_images(tmp_path / "new", degraded_digits.test.images[:40])
    lines = [json.loads(line) for line in run_predict(tmp_path / "exported").stdout.splitlines()]
    torch_predictor = salt_client.Predictor(model, saved)
    assert len(lines) == 40
    assert [line["label"] for line in lines] == [torch_predictor(line["path"]).label for line in lines]
    assert "salt-client export" in run_predict(directory).stderr
    assert not (tmp_path / "exported/report.html").exists()
    with pytest.raises(InputError, match="own directory"):
        salt_client.export(saved, directory, overwrite=True)
