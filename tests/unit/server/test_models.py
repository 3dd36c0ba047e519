"""Loading models from each kind of source, with overrides."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision

from salt_common.data.loading import load_dataset
from salt_common.errors import InputError
from salt_server.models.loading import Overrides, load_model
from salt_server.models.pretraining import PretrainingConfig, pretrain
from salt_server.runtime.served_model import prepare_model
from tests.support.commands import assert_short_error, run_command


def test_pretrain_writes_a_directory_that_serves(tmp_path):
    process = run_command("salt-server", "pretrain", "--data", "digits", "--out", tmp_path / "m", "--epochs", 3)
    assert float(process.stdout.split()[-1].rstrip("%.")) > 90
    assert prepare_model(load_model(tmp_path / "m")).description.classes == tuple("0123456789")


def test_pretrain_learns_from_many_images_in_few_steps(tmp_path):
    digits = load_dataset("digits")
    large_dataset = replace(digits, train=digits.train[np.resize(np.arange(len(digits.train)), 10_240)])
    progress_calls = []
    accuracy = pretrain(
        large_dataset, tmp_path / "m", PretrainingConfig(epochs=1), lambda _, *counts: progress_calls.append(counts)
    )
    assert progress_calls[-1] == (20, 20)
    assert accuracy > 0.9


@pytest.mark.parametrize("source", ["timm/test_resnet", "torchvision/squeezenet1_1"])
def test_overrides_replace_weights_class_names_and_preprocessing(tmp_path, source):
    library, name = source.split("/")
    create_network = timm.create_model if library == "timm" else torchvision.models.get_model
    network = create_network(name, num_classes=3).eval()
    torch.save(
        {"state_dict": {f"module.{key}": value for key, value in network.state_dict().items()}}, tmp_path / "w.pt"
    )
    (tmp_path / "names.txt").write_text("a\nb\nc\n")
    (tmp_path / "preprocessing.json").write_text('{"input_size": [3, 48, 64], "mean": [0, 0, 0]}')
    model = load_model(source, Overrides(tmp_path / "w.pt", tmp_path / "names.txt", tmp_path / "preprocessing.json"))
    assert (model.classes, model.preprocessing.mean) == (("a", "b", "c"), (0, 0, 0))
    inputs = torch.randn(1, 3, 48, 64)
    assert torch.equal(model.network(inputs), network(inputs))


def test_model_loads_from_a_function_in_the_working_directory(tmp_path):
    (tmp_path / "vendor.py").write_text(
        "from torch import nn\n"
        "def make(): return nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.Conv2d(4, 2, 28), nn.Flatten())\n"
    )
    process = run_command("salt-server", "splits", "--model", "vendor:make", "--json", cwd=tmp_path)
    assert [(split["name"], split["shape"], split["default"]) for split in json.loads(process.stdout)] == [
        ("0", [4, 28, 28], True)
    ]
    assert "--preprocessing" in process.stderr


def test_class_names_must_match_the_outputs(model_directory, tmp_path):
    (tmp_path / "names.txt").write_text("a\nb\n")
    with pytest.raises(InputError, match="10 outputs and 2 class names"):
        prepare_model(load_model(model_directory, Overrides(class_names=tmp_path / "names.txt")))


def test_fingerprint_depends_on_weights_and_split_but_not_directory_name(full_model, model_directory, tmp_path):
    copied_directory = shutil.copytree(model_directory, tmp_path / "copy")
    assert (
        load_model(copied_directory).compute_fingerprint("layer1")
        == full_model.compute_fingerprint("layer1")
        != full_model.compute_fingerprint("layer2")
    )
    weights = safetensors.torch.load((copied_directory / "model.safetensors").read_bytes())
    weights["fc.bias"][0] += 1
    safetensors.torch.save_file(weights, copied_directory / "model.safetensors")
    assert load_model(copied_directory).compute_fingerprint("layer1") != full_model.compute_fingerprint("layer1")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"format": 2}, "Upgrade"),
        ({"format": None}, 'no "format" key'),
        ({"classes": ["a"]}, "fc.weight"),
        ({"mean": 0}, "mean"),
        ({"std": [1, 1, "1"]}, r"config\.json is not valid \(std\.2"),
        ({"classes": "0123456789"}, "classes"),
        ({"architecture": "x"}, "'x'"),
    ],
)
def test_invalid_model_config_is_rejected(model_directory, tmp_path, overrides, message):
    config = shutil.copytree(model_directory, tmp_path / "copy") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | overrides))
    with pytest.raises(InputError, match=message):
        load_model(tmp_path / "copy")


def test_model_config_may_have_integers_and_unknown_keys(model_directory, tmp_path):
    config_path = shutil.copytree(model_directory, tmp_path / "copy") / "config.json"
    overrides = {"mean": [0, 0, 0], "crop": 1, "classes": list(range(10)), "author": "vendor"}
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | overrides))
    model = load_model(tmp_path / "copy")
    assert model.classes == tuple("0123456789")
    # The fingerprint of format 1 hashes this JSON, in which 0 is not 0.0.
    assert json.dumps([model.preprocessing.mean, model.preprocessing.crop_fraction]) == "[[0, 0, 0], 1]"


@pytest.mark.parametrize("source", ["resnet18", "timm/nothing", "torchvision/nothing", "no_module:make", "os:getcwd"])
def test_unknown_model_is_rejected(source):
    with pytest.raises(InputError, match=source.split("/")[-1]):
        load_model(source)


def test_serve_reports_port_in_use(address):
    assert_short_error(run_command("salt-server", "serve", "--listen", address), "already in use", "--listen")
