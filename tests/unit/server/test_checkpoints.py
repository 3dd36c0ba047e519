"""Weights as training frameworks save them."""

import argparse
import json
import logging
from collections import defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from torch import nn

from salt_common.errors import InputError
from salt_server.models.fine_tuned import load_fine_tuned
from salt_server.models.loading import Overrides, load_model
from salt_server.models.weights import WeightsFile

SOURCE = "timm/test_resnet"
INPUTS = torch.linspace(-1, 1, 3 * 32 * 32).reshape(1, 3, 32, 32)


class AttributeDict(dict):
    """As Lightning's, which holds the hyperparameters."""


class FileCreator:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def create_network(seed=0, num_classes=3):
    torch.manual_seed(seed)
    return timm.create_model("test_resnet", num_classes=num_classes).eval()


def get_state(network, prefix=""):
    return {prefix + key: tensor for key, tensor in network.state_dict().items()}


@pytest.fixture(scope="module")
def network():
    return create_network()


@pytest.fixture
def load_checkpoint(tmp_path):
    def save_and_load(checkpoint, entry=None):
        torch.save(checkpoint, tmp_path / "last.ckpt")
        return load_model(SOURCE, Overrides(tmp_path / "last.ckpt", weights_entry=entry))

    return save_and_load


CHECKPOINTS = {
    "compiled and parallel": lambda network: get_state(network, "module._orig_mod."),
    "compiled blocks": lambda network: {
        key.replace("layer1.", "layer1._orig_mod."): tensor for key, tensor in get_state(network).items()
    },
    "lightning": lambda network: {
        "state_dict": get_state(network, "net.") | {"criterion.weight": torch.ones(3)},
        "hyper_parameters": AttributeDict(root=Path("data"), counts=defaultdict(list, a=[1]), loss=nn.MSELoss()),
        "optimizer_states": [{"state": {0: {"exp_avg": torch.ones(3)}}}],
    },
    "timm": lambda network: {"state_dict": get_state(network), "args": argparse.Namespace(), "metric": np.float64(1)},
    "nested": lambda network: {"run": {"net": get_state(network)}, "rng_state": torch.ones(2)},
    "whole module": lambda network: nn.DataParallel(network),
    "dropout in the classifier": lambda network: {
        key.replace("fc.", "fc.1."): tensor for key, tensor in get_state(network).items()
    },
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_checkpoint_gives_the_outputs_of_the_saved_network(kind, network, load_checkpoint):
    assert torch.equal(load_checkpoint(CHECKPOINTS[kind](network)).network(INPUTS), network(INPUTS))


def test_checkpoint_code_is_not_run(network, load_checkpoint, tmp_path):
    model = load_checkpoint({"model": get_state(network), "callback": FileCreator(tmp_path / "created")})
    assert torch.equal(model.network(INPUTS), network(INPUTS))
    assert not (tmp_path / "created").exists()


def test_directory_of_shards_is_loaded(network, tmp_path):
    state = get_state(network, "module.")
    weight_map = {key: f"model-{index % 2}.safetensors" for index, key in enumerate(state)}
    for name in set(weight_map.values()):
        safetensors.torch.save_file({key: state[key] for key in state if weight_map[key] == name}, tmp_path / name)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert torch.equal(load_model(SOURCE, Overrides(tmp_path)).network(INPUTS), network(INPUTS))


def test_raw_weights_are_the_default_and_the_average_can_be_selected(network, load_checkpoint, caplog):
    averaged = create_network(seed=1)
    checkpoint = {"state_dict_ema": get_state(averaged, "module."), "state_dict": get_state(network)}
    with caplog.at_level(logging.INFO):
        assert torch.equal(load_checkpoint(checkpoint).network(INPUTS), network(INPUTS))
        assert torch.equal(load_checkpoint(checkpoint, "state_dict_ema").network(INPUTS), averaged(INPUTS))
    assert "raw weights in entry 'state_dict'" in caplog.messages[0]
    assert "Using entry 'state_dict_ema.module'" in caplog.messages[1]


def test_ambiguous_entries_are_refused(network, load_checkpoint):
    checkpoint = get_state(create_network(seed=1), "student.") | get_state(network, "teacher.")
    with pytest.raises(InputError, match=r"'student', 'teacher'\. Select one with --weights-entry"):
        load_checkpoint(checkpoint)
    with pytest.raises(InputError, match="no entry 'ema'"):
        load_checkpoint(checkpoint, "ema")
    assert torch.equal(load_checkpoint(checkpoint, "teacher").network(INPUTS), network(INPUTS))


def test_classifier_outside_the_backbone_is_dropped_only_on_request(load_checkpoint):
    backbone = create_network(num_classes=0)
    checkpoint = get_state(backbone, "backbone.") | get_state(nn.Linear(96, 3), "head.")
    with pytest.raises(InputError, match=r"outside 'backbone': head\.weight"):
        load_checkpoint(checkpoint)
    model = load_checkpoint(checkpoint, "backbone")
    assert model.returns_embedding
    assert torch.equal(model.network(INPUTS), backbone(INPUTS))


def test_mismatch_names_a_key_and_shape_of_each_kind(network, load_checkpoint):
    state = get_state(network) | {"bn1.bias": torch.ones(5), "layer5.weight": torch.ones(2, 2)}
    del state["bn1.weight"]
    with pytest.raises(InputError) as error:
        load_checkpoint(state)
    assert "3 tensors: bn1.weight is absent in the file" in str(error.value)
    assert "bn1.bias is (5,) in the file, and (32,) in the model" in str(error.value)
    assert "layer5.weight is (2, 2) in the file, and absent in the model" in str(error.value)


def test_classifier_of_several_layers_is_refused(load_checkpoint):
    network = create_network()
    network.fc = nn.Sequential(nn.Linear(96, 8), nn.ReLU(), nn.Linear(8, 3))
    with pytest.raises(InputError, match=r"fc\.0\.weight.*\n.*module:function"):
        load_checkpoint(get_state(network))


def test_auxiliary_classifiers_may_keep_their_class_count(tmp_path):
    def build_googlenet(class_count):
        return torchvision.models.googlenet(num_classes=class_count, init_weights=False).eval()

    network = build_googlenet(5)
    network.fc = nn.Linear(1024, 3)
    torch.save(network.state_dict(), tmp_path / "weights.pth")
    loaded, class_count = load_fine_tuned(build_googlenet, WeightsFile(tmp_path / "weights.pth"))
    assert class_count == 3
    assert torch.equal(loaded(INPUTS), network(INPUTS))


def test_checkpoint_with_a_deque_of_metrics_loads(network, tmp_path):
    torch.save({"model": get_state(network), "losses": deque([0.5, 0.4], maxlen=10)}, tmp_path / "weights.pt")
    model = load_model(SOURCE, Overrides(weights=tmp_path / "weights.pt"))
    torch.testing.assert_close(model.network(INPUTS), network(INPUTS))
