"""Rewrites of a frozen graph that make it faster and preserve its function."""

import copy
from collections.abc import Iterator
from typing import TypeVar

import torch
from torch import fx, nn
from torch.fx.passes.shape_prop import ShapeProp
from torch.nn.utils.fusion import fuse_conv_bn_eval

from salt_common.nn.devices import select_memory_format
from salt_server.runtime.cpu import PrepackedConv, can_prepack
from salt_server.runtime.int8 import Int8Conv, Int8Linear, is_worth_quantizing

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def optimize_graph(graph: fx.GraphModule, example: torch.Tensor, device: torch.device, dtype: torch.dtype) -> nn.Module:
    """Return an optimized copy of `graph`, which takes channels-last input on `device` in `dtype`.

    Args:
        graph: A frozen graph on the CPU in float32.
        example: An input batch. The result supports any batch size, but only this sample shape.
        device: The device of the result.
        dtype: The dtype of the result. With int8, the result is approximate, takes float32, and has no gradient.
    """
    optimized = copy.deepcopy(graph)
    _fold_batch_norms(optimized)
    ShapeProp(optimized).propagate(example.clone())
    if dtype == torch.int8:
        _quantize_layers(optimized, device)
        dtype = torch.float32
    for node, conv in _find_replaceable_modules(optimized, nn.Conv2d):
        input_shape = node.all_input_nodes[0].meta["tensor_meta"].shape
        optimized.add_submodule(str(node.target), _optimize_conv(conv, input_shape, device, dtype))
    _retarget_nodes(optimized, device)
    optimized.to(device, dtype).requires_grad_(False)
    return optimized.eval()


class DenseConv(nn.Module):
    """A convolution over a `height` by `width` map smaller than its kernel, as one matrix product without padding."""

    def __init__(self, conv: nn.Conv2d, height: int, width: int) -> None:
        super().__init__()
        conv_without_bias = copy.deepcopy(conv)
        conv_without_bias.bias = None
        input_size = height * width * conv.in_channels
        impulses = torch.eye(input_size).view(input_size, height, width, -1).permute(0, 3, 1, 2)
        responses = conv_without_bias(impulses).permute(0, 2, 3, 1)
        self._output_shape = responses.shape[1:]
        self.weight = nn.Parameter(responses.reshape(input_size, -1).T.contiguous())
        bias = torch.zeros(conv.out_channels) if conv.bias is None else conv.bias
        self.bias = nn.Parameter(bias.expand(self._output_shape).flatten().clone())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        flat_output = nn.functional.linear(x.permute(0, 2, 3, 1).flatten(1), self.weight, self.bias)
        return flat_output.view(-1, *self._output_shape).permute(0, 3, 1, 2)


def _optimize_conv(conv: nn.Conv2d, input_shape: torch.Size, device: torch.device, dtype: torch.dtype) -> nn.Module:
    """Return the fastest equivalent of `conv`, which is itself moved to `device` and `dtype`."""
    height, width = input_shape[-2:]
    module: nn.Module = conv
    if conv.groups == 1 and height * width < conv.weight[0, 0].numel():
        module = DenseConv(conv, height, width).to(device, dtype)
    conv.to(device, dtype)
    conv.weight.data = conv.weight.contiguous(memory_format=select_memory_format(4))
    return PrepackedConv(conv, input_shape, module) if can_prepack(conv, device) else module


def _quantize_layers(graph: fx.GraphModule, device: torch.device) -> None:
    layers: list[tuple[fx.Node, nn.Conv2d | nn.Linear]] = [*_find_replaceable_modules(graph, nn.Linear)]
    layers += [(node, conv) for node, conv in _find_replaceable_modules(graph, nn.Conv2d) if can_prepack(conv, device)]
    for node, layer in layers:
        source = node.all_input_nodes[0]
        input_shape = source.meta["tensor_meta"].shape
        if is_worth_quantizing(layer, input_shape, node.meta["tensor_meta"].shape):
            arguments = (input_shape, _is_relu(graph, source))
            int8_layer = Int8Conv(layer, *arguments) if isinstance(layer, nn.Conv2d) else Int8Linear(layer, *arguments)
            graph.add_submodule(str(node.target), int8_layer)


def _is_relu(graph: fx.GraphModule, node: fx.Node) -> bool:
    if node.op == "call_module":
        return type(graph.get_submodule(str(node.target))) in (nn.ReLU, nn.ReLU6)
    return node.target in (nn.functional.relu, torch.relu, torch.ops.aten.relu.default, torch.ops.aten.relu_.default)


def _retarget_nodes(graph: fx.GraphModule, device: torch.device) -> None:
    """Replace the device that tracing recorded, and each view, which can fail on channels-last strides."""
    for node in graph.graph.nodes:
        node.args, node.kwargs = fx.node.map_aggregate(
            (node.args, node.kwargs), lambda value: device if isinstance(value, torch.device) else value
        )
        if node.op == "call_method" and node.target == "view":
            node.target = "reshape"
    graph.recompile()


def _fold_batch_norms(graph: fx.GraphModule) -> None:
    norms = dict(_find_replaceable_modules(graph, nn.BatchNorm2d))
    for node, conv in _find_replaceable_modules(graph, nn.Conv2d):
        user = next(iter(node.users))
        if len(node.users) == 1 and user in norms and norms[user].running_mean is not None:
            graph.add_submodule(str(node.target), fuse_conv_bn_eval(conv, norms[user]))
            user.replace_all_uses_with(node)
            graph.graph.erase_node(user)
    graph.delete_all_unused_submodules()
    graph.recompile()


def _find_replaceable_modules(graph: fx.GraphModule, module_type: type[ModuleT]) -> Iterator[tuple[fx.Node, ModuleT]]:
    """Yield the modules of exactly `module_type` that one node calls and no other node references."""
    references = [node for node in graph.graph.nodes if node.op in ("call_module", "get_attr")]
    for node in references:
        reference_count = sum(f"{other.target}.".startswith(f"{node.target}.") for other in references)
        if node.op == "call_module" and reference_count == 1:
            module = graph.get_submodule(node.target)
            if type(module) is module_type:
                yield node, module
