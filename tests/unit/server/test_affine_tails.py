"""The split before the last layer, and the error that names it."""

import numpy as np
import pytest
import timm
import torch
from torch import nn

from salt_common.data.preprocessing import Preprocessing
from salt_common.encryption.fixed_point import WEIGHT_BITS
from salt_common.errors import InputError
from salt_server.models.model import Model
from salt_server.partitioning.affine import build_affine_map
from salt_server.partitioning.partition import cut_graph
from salt_server.partitioning.split_points import select_split_point
from salt_server.partitioning.tracing import trace_model
from salt_server.runtime.split_builder import SplitBuilder


class FunctionalClassifier(nn.Module):
    """No module's output is the last layer's input, and the hidden layer has most of the multiply-adds."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 1)
        self.hidden = nn.Linear(256, 16)
        self.fc = nn.Linear(16, 500)

    def forward(self, x):
        return self.fc(torch.relu(self.hidden(self.conv(x).flatten(1))))


def create_convnet(*last_layers):
    return nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), *last_layers)


def create_vit():
    options = {"img_size": 8, "patch_size": 4, "dynamic_img_size": False, "depth": 1, "global_pool": "avg"}
    return timm.create_model("test_vit", num_classes=7, **options)


def wrap_network(network):
    return Model("tested", network.eval().requires_grad_(False), Preprocessing((3, 8, 8)))


def trace_network(network):
    return trace_model(wrap_network(network))


@pytest.mark.parametrize(
    ("create_network", "expected_split"),
    [
        (lambda: create_convnet(nn.Linear(4, 1)), "2"),
        (lambda: create_convnet(nn.Linear(4, 6), nn.ReLU6(), nn.BatchNorm1d(6), nn.Linear(6, 3)), "5"),
        (FunctionalClassifier, "fc.input"),
        (create_vit, "fc_norm"),
    ],
)
def test_error_names_a_split_whose_map_gives_the_logits(create_network, expected_split):
    torch.manual_seed(0)
    traced = trace_network(create_network())
    default_point = select_split_point(traced, None)
    assert default_point.feature_shape[1:] != (1, 1)
    with pytest.raises(InputError, match=f"not affine.\nStart the server with --split {expected_split} "):
        build_affine_map(traced, default_point.name, default_point.name)
    features = cut_graph(traced, select_split_point(traced, expected_split)).example_features[0].numpy()
    affine_map = build_affine_map(traced, expected_split, expected_split)
    inputs, output_scale = affine_map.encoding.normalize_features(features)
    logits = affine_map.weights @ inputs * output_scale / 2**WEIGHT_BITS
    np.testing.assert_allclose(logits, traced.example_logits[0], atol=1e-5)


def test_tail_on_a_pooled_vector_stays_in_float32(monkeypatch):
    monkeypatch.setattr("salt_server.runtime.split_builder.select_compute_dtype", lambda _: torch.bfloat16)
    torch.manual_seed(0)
    builder = SplitBuilder(wrap_network(create_convnet(nn.Linear(4, 3))), "3", torch.device("cpu"), fp32=False)
    dtypes = [builder.build_split(name).tail.fast_executor.dtype for name in ("1", "2", "3")]
    assert dtypes == [torch.bfloat16, torch.float32, torch.float32]


@pytest.mark.parametrize("activation", [nn.LogSoftmax(1), nn.Hardtanh(-100, 100)])
def test_model_that_ends_with_an_activation_has_no_affine_tail(activation):
    with pytest.raises(InputError, match="No split of this model"):
        build_affine_map(trace_network(create_convnet(nn.Linear(4, 3), activation)), "2", "2")


def test_error_names_the_limit_that_a_split_exceeds(monkeypatch):
    traced = trace_network(create_convnet(nn.Linear(4, 3)))
    assert build_affine_map(traced, "1", "1").encoding.feature_count == 256
    monkeypatch.setattr("salt_server.partitioning.affine.MAX_AFFINE_WEIGHTS", 3 * 255)
    with pytest.raises(InputError, match=r"256 inputs, which is too many.\nStart the server with --split 2 "):
        build_affine_map(traced, "1", "1")
    monkeypatch.setattr("salt_server.partitioning.affine.MAX_HEAD_BYTES", 1)
    with pytest.raises(InputError, match="the head would exceed"):
        build_affine_map(traced, "1", "1")
