import pytest
import torch
from torch import nn

from salt_server.runtime.cpu import PrepackedConv, can_prepack
from salt_server.runtime.graph_passes import DenseConv

GEOMETRIES = [
    {"padding": 1},
    {"padding": 1, "stride": 2, "bias": False},
    {"padding": (2, 1), "dilation": (2, 1)},
]


def create_conv(**geometry):
    torch.manual_seed(0)
    return nn.Conv2d(4, 6, 3, **geometry).requires_grad_(False)


def assert_same_output_and_gradient(module, conv, inputs):
    inputs.requires_grad_()
    actual = module(inputs)
    expected = conv(inputs)
    torch.testing.assert_close(actual, expected)
    output_gradient = torch.randn_like(expected)
    torch.testing.assert_close(*(torch.autograd.grad(output, inputs, output_gradient) for output in (actual, expected)))


@pytest.mark.parametrize("size", [(1, 1), (2, 3)])
@pytest.mark.parametrize("geometry", [*GEOMETRIES, {"padding": 1, "padding_mode": "replicate"}])
def test_dense_conv_equals_the_convolution(geometry, size):
    conv = create_conv(**geometry)
    assert_same_output_and_gradient(DenseConv(conv, *size), conv, torch.randn(3, 4, *size))


@pytest.mark.skipif(not can_prepack(nn.Conv2d(1, 1, 1), torch.device("cpu")), reason="needs oneDNN and AVX")
@pytest.mark.parametrize("geometry", [*GEOMETRIES, {"groups": 2}])
def test_prepacked_conv_equals_the_convolution_and_handles_only_small_inference_batches(geometry):
    conv = create_conv(**geometry).to(memory_format=torch.channels_last)
    inputs = torch.randn(9, 4, 5, 7).contiguous(memory_format=torch.channels_last)
    expected = conv(inputs)
    prepacked = PrepackedConv(conv, inputs.shape, conv)
    fallback_batch_sizes = []
    conv.register_forward_hook(lambda _module, _inputs, output: fallback_batch_sizes.append(len(output)))
    for batch_size in (1, 8, 9):
        torch.testing.assert_close(prepacked(inputs[:batch_size]), expected[:batch_size])
    assert fallback_batch_sizes == [9]
    assert_same_output_and_gradient(prepacked, conv, inputs[:1].clone())
