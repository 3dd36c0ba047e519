"""A model is served with its library's preprocessing and names, and also with those of format 1."""

import hashlib
import json
import shutil
from dataclasses import replace

import grpc
import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from PIL import Image
from torch import nn
from torch.nn import functional as F

import salt_client
from salt_common.codecs.base import EXACT
from salt_common.data.class_names import match_names
from salt_common.data.preprocessing import Preprocessing
from salt_common.protocol import tensors
from salt_common.protocol.generated import tail_pb2 as pb
from salt_common.protocol.generated import tail_pb2_grpc as rpc
from salt_common.protocol.model_info import ModelInfo
from salt_server.app import Server
from salt_server.config import ServerConfig
from salt_server.models.loading import Overrides, load_model
from salt_server.models.model import Model
from salt_server.runtime.served_model import prepare_model
from tests.support.commands import run_json

TIMM_SOURCE = "timm/test_resnet.r160_in1k"
TORCHVISION_SOURCE = "torchvision/squeezenet1_1"
FUNCTION_SOURCE = "tests.integration.server.test_model_revisions:create_small_network"
IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (301, 403, 3), np.uint8))

# `load_model(...).fingerprint("split")` at commit 291e64a, by source and override files. Never update these.
FORMAT_1_FINGERPRINTS = {
    (TIMM_SOURCE, ""): "c27abff34b90708cfa07a9839f9f159a3d0e8c01be57903cb1ecc082d773a2dc",
    (TIMM_SOURCE, "weights"): "3e46e41a29219fb9ea0eca46636441962ae36e6af6cbb591ede9c03702bab36c",
    (
        TIMM_SOURCE,
        "weights class_names preprocessing",
    ): "cbea541ea491fb18dcaa6517809795cefc671c5ed3a7fd0a57919d4bd1baf2f6",
    (TORCHVISION_SOURCE, ""): "44f72020987037d470266ef446cb46bcf106d541e87e1e5fb8c319c866a7f882",
    (TORCHVISION_SOURCE, "weights"): "08f385982dbf64589d4eb3d86390f81c47eab0039edfce7d096cd768039e5d89",
    (
        TORCHVISION_SOURCE,
        "class_names preprocessing",
    ): "51e9b561289662988c48e599eef6b23a4fb42e51aced9d57d052eab52cf3ff5c",
    (FUNCTION_SOURCE, ""): "c2088fdfd3c48d5ce719b76a168d25e4830eb06563fca7bf825fa019186587b5",
}


def fill_weights(network):
    """Set weights that depend on no random number generator, and so on no library's version."""
    for name, tensor in network.state_dict().items():
        if tensor.is_floating_point():
            values = np.frombuffer(hashlib.shake_128(name.encode()).digest(tensor.numel()), np.int8) / 1024
            is_scale = tensor.ndim == 1 and name.endswith(("weight", "running_var"))
            tensor.copy_(torch.from_numpy(values + is_scale).view(tensor.shape))
    return network.eval()


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(inputs)


def create_small_network(activation=None, stride=1):
    layers = [nn.Conv2d(3, 8, 3, stride), activation or nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return fill_weights(nn.Sequential(*layers, nn.Linear(8, 3))).requires_grad_(False)


def create_small_model(classes=(), **options):
    return Model("small", create_small_network(**options), Preprocessing((3, 8, 8)), classes)


@pytest.fixture
def load_offline(monkeypatch, tmp_path):
    """Return a `load_model` that uses `fill_weights` instead of a download, and creates the named override files."""
    create_timm_model = timm.create_model
    get_torchvision_model = torchvision.models.get_model

    def create_without_download(name, pretrained=False, **options):
        return fill_weights(create_timm_model(name, **options))

    def get_without_download(name, weights=None, **options):
        return fill_weights(get_torchvision_model(name, **options))

    monkeypatch.setattr(timm, "create_model", create_without_download)
    monkeypatch.setattr(torchvision.models, "get_model", get_without_download)

    def load_with_overrides(source, override_names=""):
        paths = {name: tmp_path / f"{name}.json" for name in ("class_names", "preprocessing")}
        paths["class_names"].write_text(json.dumps([f"name {index // 2}" for index in range(1000)]))
        paths["preprocessing"].write_text('{"input_size": [3, 48, 64], "mean": [0, 0, 0], "crop": 1}')
        paths["weights"] = tmp_path / "weights.safetensors"
        if "weights" in override_names:
            safetensors.torch.save_file(load_model(source).network.state_dict(), paths["weights"])
        return load_model(source, Overrides(**{name: paths[name] for name in override_names.split()}))

    return load_with_overrides


@pytest.fixture(scope="module")
def duplicate_names_address():
    served_model = prepare_model(create_small_model(("crane", "heron", "crane")), "1")
    with Server(served_model, ServerConfig("127.0.0.1:0")) as server:
        yield str(server.address)


def preprocess_image(model):
    return torch.from_numpy(model.preprocessing.normalize(model.preprocessing.resize_and_crop(IMAGE)[None]))


@pytest.mark.parametrize(("source", "override_names"), FORMAT_1_FINGERPRINTS)
def test_format_1_fingerprint_is_unchanged(source, override_names, load_offline):
    model = load_offline(source, override_names)
    assert model.compute_format_1_fingerprint("split") == FORMAT_1_FINGERPRINTS[source, override_names]


def test_timm_model_has_timm_transform(load_offline):
    model = load_offline(TIMM_SOURCE)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model.network))
    torch.testing.assert_close(preprocess_image(model)[0], transform(IMAGE))


def test_every_torchvision_model_has_its_transform(monkeypatch):
    monkeypatch.setattr(torchvision.models, "get_model", lambda *_, **__: nn.Identity())
    names = torchvision.models.list_models(torchvision.models)
    transforms = {name: torchvision.models.get_model_weights(name).DEFAULT.transforms() for name in names}
    for name in {repr(transform): name for name, transform in transforms.items()}.values():
        torch.testing.assert_close(preprocess_image(load_model(f"torchvision/{name}"))[0], transforms[name](IMAGE))


@pytest.mark.parametrize("name", ["inception_v3", "googlenet"])
def test_custom_weights_get_transform_input(name, monkeypatch, tmp_path):
    """The network is replaced by one layer, because building the real one takes seconds."""
    monkeypatch.setattr(torchvision.models, "get_model", lambda _, num_classes: nn.Linear(1, num_classes))
    safetensors.torch.save_file(nn.Linear(1, 3).state_dict(), tmp_path / "weights.safetensors")
    model = load_model(f"torchvision/{name}", Overrides(tmp_path / "weights.safetensors"))
    transform = torchvision.models.get_model_weights(name).DEFAULT.transforms()
    with torch.device("meta"):
        reference = getattr(torchvision.models, name)(transform_input=True, init_weights=False)
    torch.testing.assert_close(preprocess_image(model), reference._transform_input(transform(IMAGE)[None]))
    assert model.get_format_1_settings()[1].mean == tuple(transform.mean)


@pytest.mark.parametrize("source", [TIMM_SOURCE, TORCHVISION_SOURCE])
def test_imagenet_names_are_unique_and_match(source, load_offline):
    classes = load_offline(source).classes
    assert len(set(classes)) == 1000
    assert match_names(["crane_bird", "crane", "maillot", "Maillot tank suit"], classes) == [134, 517, 638, 639]


@pytest.mark.parametrize("source", [TIMM_SOURCE, TORCHVISION_SOURCE])
def test_custom_weights_with_same_output_count_keep_names(source, load_offline):
    model = load_offline(source, "weights")
    assert model.classes[985:986] == ("daisy",)
    assert model.compute_fingerprint("split") == load_offline(source).compute_fingerprint("split")


def test_duplicate_names_get_their_index(duplicate_names_address, tmp_path):
    IMAGE.save(tmp_path / "a.png")
    with salt_client.connect(duplicate_names_address) as model:
        assert model.classes == ("crane (0)", "heron", "crane (2)")
        expected_index = int(model.tail(model.head(model.preprocess([IMAGE]))).argmax())
        assert salt_client.Predictor(model)(IMAGE).class_index == expected_index
    prediction = run_json("predict", "--server", duplicate_names_address, tmp_path / "a.png")
    assert (prediction["class_index"], prediction["label"]) == (expected_index, model.classes[expected_index])


def test_first_release_client_gets_format_1_revision(duplicate_names_address):
    """Such a client reads only the top-level fields, and sends their fingerprint."""
    model = create_small_model(("crane", "heron", "crane"))
    features = tensors.pack(np.ones((1, 8, 6, 6), np.float32), EXACT.prediction)
    with grpc.insecure_channel(duplicate_names_address, [("grpc.enable_http_proxy", 0)]) as channel:
        stub = rpc.TailStub(channel)
        message = stub.Describe(pb.DescribeRequest())
        fingerprints = (model.compute_fingerprint("1"), message.fingerprint)
        logits = [stub.Forward(pb.ForwardRequest(fingerprint=name, features=features)).logits for name in fingerprints]
    assert message.fingerprint == model.compute_format_1_fingerprint("1")
    assert tuple(message.classes) == model.classes
    assert logits[0] == logits[1]
    assert ModelInfo.from_message(message).fingerprints == fingerprints


def test_client_selects_newest_revision_that_it_supports(served_model):
    message = served_model.description.to_message()
    message.later_revisions.add(fingerprint="future", preprocessing=pb.Preprocessing(version=99))
    assert ModelInfo.from_message(message) == served_model.description
    message.ClearField("later_revisions")  # as the first release's server responds
    message.preprocessing.ClearField("version")
    assert ModelInfo.from_message(message).preprocessing.version == 1


def test_fingerprint_covers_computation():
    activations = [nn.ReLU(), nn.GELU(), nn.ReLU6(), nn.LeakyReLU(0.1), nn.LeakyReLU(0.2), Function(torch.tanh)]
    models = [*(create_small_model(activation=activation) for activation in activations), create_small_model(stride=2)]
    assert len({model.compute_fingerprint("0") for model in models}) == len(models)


def test_fingerprint_ignores_how_computation_is_written():
    """The constant pins the definition, and fails on a machine or a torch version that computes another value."""
    activations = [nn.ReLU(), nn.ReLU(inplace=True), Function(F.relu), Function(lambda x: (x + x.abs()).float() / 2)]
    models = [replace(create_small_model(activation=item), name=str(item)) for item in activations]
    assert {model.compute_fingerprint("0") for model in models} == {
        "939cd9c4550f61f59be45fa1826a5dec5af2014bf3c7d7299af0127e5824c9dc"
    }


def test_new_adapter_is_rejected_for_other_activation(duplicate_names_address, fast_recipe):
    with salt_client.connect(duplicate_names_address) as model:
        options = {"classes": ["0", "1"], "recipe": replace(fast_recipe, epochs=1, width=8)}
        adapter = salt_client.train(model, **options).adapter
    other_model = create_small_model(("crane", "heron", "crane"), activation=nn.Tanh())
    with (
        Server(prepare_model(other_model, "1"), ServerConfig("127.0.0.1:0")) as server,
        salt_client.connect(str(server.address)) as model,
        pytest.raises(salt_client.SaltError, match="was trained for"),
    ):
        salt_client.Predictor(model, adapter)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
@pytest.mark.parametrize("is_deleted", [False, True])
def test_damaged_demo_model_is_rebuilt(name, is_deleted, full_model, model_directory, monkeypatch, tmp_path):
    path = shutil.copytree(model_directory, tmp_path / "models" / model_directory.name) / name
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    if is_deleted:
        path.unlink()
    monkeypatch.setenv("SALT_CACHE", str(tmp_path))
    # The session's demo model replaces the training run, which takes seconds.
    monkeypatch.setattr("salt_server.models.demo.pretrain", lambda _, out, *__: shutil.copytree(model_directory, out))
    assert load_model().compute_fingerprint("layer1") == full_model.compute_fingerprint("layer1")
    assert path.read_bytes() == (model_directory / name).read_bytes()
