import logging
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
import torchvision
from torch import nn

from salt_common.data.preprocessing import Preprocessing
from salt_common.errors import InputError
from salt_common.onnx.session import OnnxGraph
from salt_server.models.architectures import CIFAR_RESNET18, build_network
from salt_server.models.model import Model
from salt_server.partitioning.costs import compute_split_costs
from salt_server.partitioning.partition import partition_model
from salt_server.partitioning.split_points import select_split_point
from salt_server.partitioning.tracing import trace_model
from salt_server.runtime.served_model import prepare_model
from salt_server.runtime.split_builder import SplitBuilder
from tests.support.commands import ROOT


def create_timm_mobilenet():
    """Omit repeated blocks, which add export time but no operator."""
    network = timm.create_model("mobilenetv3_small_050", num_classes=7)
    del network.blocks[4][1:], network.blocks[3][1:], network.blocks[2][2:], network.blocks[1][1:]
    return network


def create_torchvision_mobilenet():
    """Omit repeated blocks, which add export time but no operator."""
    network = torchvision.models.mobilenet_v3_small(num_classes=7)
    for index in (11, 10, 8, 6, 3):
        del network.features[index]
    return network


FAMILIES = {
    "resnet": lambda: timm.create_model("test_resnet", num_classes=7, zero_init_last=False),
    "mobilenetv3": create_timm_mobilenet,
    "efficientnet": lambda: timm.create_model("test_efficientnet", num_classes=7),
    "convnext": lambda: timm.create_model("test_convnext", num_classes=7, ls_init_value=0.5),
    "vit": lambda: timm.create_model("test_vit", num_classes=7, img_size=64, dynamic_img_size=False, init_values=0.5),
    "torchvision": create_torchvision_mobilenet,
}


def wrap_network(network, side=64):
    """Wrap `network`, and give its batch norms real statistics so that incorrect folding changes the logits."""
    model = Model("tested", network.requires_grad_(False), Preprocessing((3, side, side)))
    for norm in network.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = 1.0
    network.train()(model.create_calibration_batch(16))
    network.eval()
    return model


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected.detach().numpy()) / expected.norm().item()


@pytest.mark.parametrize("family", FAMILIES)
def test_head_and_tail_match_the_logits_and_gradient_of_the_full_model(family):
    torch.manual_seed(0)
    model = wrap_network(FAMILIES[family]())
    served_model = prepare_model(model, device="cpu")
    inputs = torch.randn(3, 3, 64, 64)
    features = OnnxGraph(served_model.head)(inputs.numpy())
    assert features.shape == (3, *served_model.description.feature_shape)
    assert compute_relative_error(served_model.tail.predict(features, exact=True), model.network(inputs)) < 1e-3

    leaf = torch.from_numpy(features).requires_grad_()
    partition_model(model).tail(leaf.clone())[:, 0].sum().backward()
    grad_output = np.eye(7, dtype=np.float32)[[0, 0, 0]]
    gradient = served_model.tail.forward_with_graph(features, exact=True).compute_gradient(grad_output)
    assert compute_relative_error(gradient, leaf.grad) < 2e-2
    assert not any(isinstance(module, nn.BatchNorm2d) for module in served_model.tail.exact_executor.network.modules())
    assert b"site-packages" not in served_model.head
    assert str(ROOT).encode() not in served_model.head


def test_paper_split_points_have_expected_shapes_and_costs():
    model = wrap_network(build_network(CIFAR_RESNET18, 10), side=32)
    traced = trace_model(model)
    names = ("BeforeBlock1", "AfterBlock1", "AfterBlock2", "afterblock3")
    shapes = [select_split_point(traced, name).feature_shape for name in names]
    assert shapes == [(64, 16, 16), (64, 16, 16), (128, 8, 8), (256, 4, 4)]
    costs = {cost.name: cost for cost in compute_split_costs(model, bandwidth=8)}
    assert costs["conv1"].device_macs == 3 * 9 * 64 * 32 * 32
    assert costs["layer2"].fp32_bytes == 32_768 > 8 * costs["layer2"].encoded_bytes
    assert costs["layer2"].upload_seconds == pytest.approx(costs["layer2"].encoded_bytes / 1e6)
    assert [cost.name for cost in costs.values() if cost.default] == [select_split_point(traced, None).name]


def test_split_before_in_place_operation_does_not_modify_features(full_model):
    full_model.network.relu.inplace = True
    try:
        tail = prepare_model(full_model, "bn1").tail
    finally:
        full_model.network.relu.inplace = False
    features = np.full((1, 32, 16, 16), -1, np.float32)
    assert not tail.forward_with_graph(features, exact=True).compute_gradient(np.ones((1, 10), np.float32)).any()
    assert (features == -1).all()


@pytest.mark.parametrize(
    ("name", "reason"), [("layer9", "no such module"), ("layer1.conv1", "not the only input of the rest of the model")]
)
def test_invalid_split_error_suggests_valid_names(full_model, name, reason):
    with pytest.raises(InputError, match=f"{reason}.\nTry .*layer1"):
        prepare_model(full_model, name)


class InputDependentBranch(nn.Module):
    def forward(self, x):
        return x.mean((2, 3)) if x.sum() > 0 else -x.mean((2, 3))


@pytest.mark.parametrize(
    ("network", "reason"),
    [
        (InputDependentBranch(), "cannot trace"),
        (nn.Sequential(nn.Flatten(), nn.Linear(192, 4)), "no module's output"),
        (nn.Conv2d(3, 3, 1), "one row of logits"),
        (nn.Conv2d(1, 3, 1), "--preprocessing"),
    ],
)
def test_model_that_cannot_be_split_is_rejected_with_the_reason(network, reason):
    with pytest.raises(InputError, match=reason):
        prepare_model(Model("tested", network.requires_grad_(False), Preprocessing((3, 8, 8))))


class ShapeDependentNetwork(nn.Module):
    """torch.fx fails on its branch. It reads the batch size before its split points, and writes to a view."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))
        self.block = nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
        self.fc = nn.Linear(64, 3)

    def forward(self, x):
        batch_size = x.shape[0]
        x = self.block(self.stem(x if x.shape[-1] == 8 else -x))
        x[:, 0] = 2 * x[:, 1]
        return self.fc(x.view(batch_size, -1) + torch.ones(batch_size, 1))


def test_exported_graph_has_optimized_tails_at_earlier_splits_for_any_batch_size():
    model = wrap_network(ShapeDependentNetwork(), side=8)
    builder = SplitBuilder(model, "block", torch.device("cpu"), fp32=True)
    assert builder.split_names == ("stem.0", "stem", "block.0", "block.1", "block")
    tail = builder.build_split("stem").tail
    inputs = torch.randn(5, 3, 8, 8)
    logits = tail.predict(model.network.stem(inputs).numpy(), exact=True)
    assert compute_relative_error(logits, model.network(inputs)) < 1e-5
    assert not any(isinstance(module, nn.BatchNorm2d) for module in tail.exact_executor.network.modules())


class EarlySizeNetwork(nn.Module):
    """torch.fx traces it, but the batch size is live until its last convolution."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 3), nn.Conv2d(4, 2, 6))

    def forward(self, x):
        batch_size = x.size(0)
        return self.layers(x).view(batch_size, -1)


def test_size_that_is_read_early_hides_no_split_point():
    assert partition_model(wrap_network(EarlySizeNetwork(), side=8)).split_point.name == "layers.0"


def create_binary_network(*last_layers):
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(144, 1), *last_layers)


def test_one_logit_is_the_second_of_two_classes():
    model = replace(wrap_network(create_binary_network(), side=8), classes=("defect",))
    builder = SplitBuilder(model, "0", torch.device("cpu"), fp32=True)
    inputs = torch.randn(3, 3, 8, 8)
    logits = builder.build_split("0").tail.predict(model.network[0](inputs).numpy(), exact=True)
    torch.testing.assert_close(torch.from_numpy(logits).softmax(1)[:, 1:], model.network(inputs).sigmoid())
    assert builder.build_revisions("0")[-1].classes == ("not defect", "defect")
    with pytest.raises(InputError, match="Remove its last sigmoid"):
        trace_model(wrap_network(create_binary_network(nn.Sigmoid()), side=8))


class AttentionNetwork(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.embed = nn.Conv2d(3, 4, 2, 2)
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)
        self.fc = nn.Linear(4, 2)
        self.attend = attend

    def forward(self, x):
        return self.fc(self.attend(self, self.embed(x).flatten(2).transpose(1, 2)).mean(1))


@pytest.mark.parametrize(
    ("attend", "projection_macs"),
    [
        (lambda _, x: (x @ x.transpose(1, 2)).softmax(2) @ x, 0),
        (lambda _, x: nn.functional.scaled_dot_product_attention(*[x[:, None].contiguous()] * 3)[:, 0], 0),
        (lambda network, x: network.attention(x, x, x, need_weights=False)[0], 4 * 16 * 4 * 4),
    ],
)
def test_multiply_adds_include_attention(attend, projection_macs):
    traced = trace_model(wrap_network(AttentionNetwork(attend), side=8))
    assert traced.total_macs == 16 * 4 * 12 + 2 * 16 * 16 * 4 + projection_macs + 4 * 2


def test_default_split_moves_before_an_operator_that_devices_refuse(caplog):
    layers = [nn.Conv2d(3, 4, 2, 2), nn.Conv2d(4, 8, 1), nn.LogSoftmax(1), nn.Conv2d(8, 8, 3), nn.Flatten()]
    model = wrap_network(nn.Sequential(*layers, nn.Linear(32, 99)), side=8)
    assert [prepare_model(model).description.split for _ in range(2)] == ["0", "0"]
    assert caplog.text.count("'LogSoftmax', which is not allowed") == 1


def test_head_and_fingerprint_are_computed_once(full_model, caplog, tmp_path, monkeypatch):
    monkeypatch.setenv("SALT_CACHE", str(tmp_path))  # another test may have exported this head
    with caplog.at_level(logging.INFO):
        first = prepare_model(full_model, "maxpool")
        monkeypatch.setattr("salt_server.models.fingerprints._compute_output_signature", lambda *_: None)
        monkeypatch.delattr("salt_server.partitioning.head_export.OnnxGraph")
        second = prepare_model(full_model, "BeforeBlock1")
    assert caplog.text.count("Exporting") == 1
    assert first.description == second.description
