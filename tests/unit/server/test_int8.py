import numpy as np
import pytest
import torch
from torch import fx, nn

from salt_common.errors import InputError
from salt_server.model_config import ModelOptions
from salt_server.runtime.cpu import has_onednn_kernels
from salt_server.runtime.graph_passes import optimize_graph
from salt_server.runtime.int8 import Int8Conv, Int8Linear
from salt_server.runtime.tail import FrozenTail

CPU = torch.device("cpu")

pytestmark = pytest.mark.skipif(not has_onednn_kernels(CPU), reason="needs oneDNN and AVX")


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def compute_errors(actual, expected):
    return (actual - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)


def create_layers(kind, is_nonnegative):
    if kind == "linear":
        layer = nn.Linear(24, 8).requires_grad_(False)
        inputs = torch.randn(4, 5, 24)
        return layer, Int8Linear(layer, inputs.shape, is_nonnegative), inputs
    layer = nn.Conv2d(8, 6, 3, **kind).requires_grad_(False)
    inputs = torch.randn(4, 8, 5, 7).contiguous(memory_format=torch.channels_last)
    return layer, Int8Conv(layer, inputs.shape, is_nonnegative), inputs


@pytest.mark.parametrize("is_nonnegative", [False, True])
@pytest.mark.parametrize("kind", ["linear", {"padding": 1}, {"stride": 2, "bias": False}, {"groups": 2, "dilation": 2}])
def test_each_sample_is_accurate_at_any_scale_and_independent_of_its_batch(kind, is_nonnegative):
    layer, quantized, inputs = create_layers(kind, is_nonnegative)
    inputs = inputs.relu() if is_nonnegative else inputs
    inputs[1] *= 1e12
    inputs[2] *= 1e-6
    inputs[3] = 0
    actual = quantized(inputs)
    errors = compute_errors(actual[:3], layer(inputs[:3]))
    assert 1e-4 < errors[0] < errors.max() + 1e-9 < 0.04
    torch.testing.assert_close(actual[3], layer(inputs)[3])
    torch.testing.assert_close(actual[:1], quantized(inputs[:1]))


def test_largest_inputs_and_weights_do_not_saturate():
    layer = nn.Conv2d(32, 4, 1, bias=False).requires_grad_(False)
    layer.weight.fill_(1)
    inputs = torch.ones(1, 32, 2, 2)
    torch.testing.assert_close(Int8Conv(layer, inputs.shape, True)(inputs), layer(inputs))


def create_tail(int8, outlier=1.0):
    """An outlier in an unused input channel coarsens the rounding of all other channels."""
    conv = nn.Conv2d(32, 32, 3, padding=1)
    network = nn.Sequential(nn.ReLU(), conv, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
    graph = fx.symbolic_trace(network.eval().requires_grad_(False))
    example = torch.rand(2, 32, 16, 16)
    conv.weight[:, 0] = 0
    example[:, 0] *= outlier
    tail = FrozenTail(
        graph, example, CPU, torch.float32, lambda dtype: optimize_graph(graph, example, CPU, dtype), int8
    )
    return tail, example.numpy()


def test_int8_is_used_only_where_it_is_allowed_and_the_features_are_lossy():
    tail, features = create_tail(int8=None)
    expected = tail.predict(features, exact=True)
    np.testing.assert_array_equal(tail.predict(features, exact=True, allow_int8=True), expected)
    np.testing.assert_array_equal(tail.predict(features, exact=False), expected)
    assert 1e-5 < np.abs(tail.predict(features, exact=False, allow_int8=True) - expected).max() < 0.01


@pytest.mark.parametrize(("int8", "outlier", "uses_int8"), [(False, 1, False), (None, 100, False), (True, 100, True)])
def test_moderate_error_needs_the_option(int8, outlier, uses_int8):
    assert (create_tail(int8, outlier)[0].int8_executor is not None) == uses_int8


def test_tail_with_only_small_layers_stays_in_float(served_model):
    assert served_model.tail.int8_executor is None


def test_inaccurate_tail_stays_in_float_despite_the_option(caplog):
    assert create_tail(int8=True, outlier=1e4)[0].int8_executor is None
    assert "would change the logits by" in caplog.text


def test_option_excludes_fp32():
    with pytest.raises(InputError, match="mutually exclusive"):
        ModelOptions(fp32=True, int8=True)
