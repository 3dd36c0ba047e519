"""Captures a network's graph with torch.export, which also follows control flow that depends on shapes."""

import operator
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram

from salt_server.partitioning.traced_model import BATCH_SIZE_KEY, ModuleOutputs

aten = torch.ops.aten

# `optimize_graph` folds and prepacks these layers, so they stay modules.
_LAYER_OPERATORS = {nn.Conv2d: aten.conv2d.default, nn.BatchNorm2d: aten.batch_norm.default}


def capture_by_export(root: nn.Module, inputs: torch.Tensor) -> tuple[fx.GraphModule, ModuleOutputs]:
    """Return the graph of `root` for any batch of samples shaped as `inputs`, and the outputs of its modules.

    Whatever does not depend on the input, such as an interpolated position embedding, becomes a constant.
    """
    program = torch.export.export(root, (inputs,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},), strict=False)
    if _has_side_effects(program):
        program = program.run_decompositions({})  # this makes the graph functional, but takes seconds
    builder = _GraphBuilder(root, program)
    graph_module = builder.build_graph_module()
    return graph_module, _find_module_outputs(graph_module.graph, builder.module_stacks)


def _get_input_node(program: ExportedProgram) -> fx.Node:
    return next(node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs)


def _find_dependent_nodes(input_node: fx.Node) -> set[fx.Node]:
    """Return `input_node`, and all nodes that depend on its values or its batch size."""
    dependent_nodes = {input_node}
    for node in input_node.graph.nodes:
        if not dependent_nodes.isdisjoint(node.all_input_nodes):
            dependent_nodes.add(node)
    return dependent_nodes


def _has_side_effects(program: ExportedProgram) -> bool:
    """Return whether an operator writes to a constant, or to a view whose base is read instead of the result."""
    dependent_nodes = _find_dependent_nodes(_get_input_node(program))
    return any(
        not node.users or node.args[0] not in dependent_nodes
        for node in dependent_nodes
        if isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable
    )


class _GraphBuilder:
    """Copies the nodes of `program` that depend on its input into a plain graph, and evaluates the others.

    Attributes:
        module_stacks: For each copied node, the name of each enclosing module by a key that is unique to the call.
    """

    def __init__(self, root: nn.Module, program: ExportedProgram) -> None:
        self.module_stacks: dict[fx.Node, dict[str, str]] = {}
        self._modules = dict(root.named_modules(remove_duplicate=False))
        self._program = program
        self._input_node = _get_input_node(program)
        self._graph = fx.Graph()
        self._attributes: dict[str, Any] = {}
        self._constants: dict[fx.Node, Any] = {}
        self._copies = {self._input_node: self._graph.placeholder("x")}
        self._batch_size = self._graph.call_function(aten.sym_size.int, (self._copies[self._input_node], 0))
        self._batch_size.meta[BATCH_SIZE_KEY] = True

    def build_graph_module(self) -> fx.GraphModule:
        dependent_nodes = _find_dependent_nodes(self._input_node)
        tensors = self._program.state_dict | self._program.constants
        tensor_names = {spec.arg.name: spec.target for spec in self._program.graph_signature.input_specs}
        *nodes, output_node = self._program.graph.nodes
        for node in nodes:
            if node is self._input_node:
                continue
            if node.op == "placeholder":
                self._constants[node] = tensors[str(tensor_names[node.name])].detach()
            elif node.op == "get_attr":
                self._constants[node] = operator.attrgetter(node.target)(self._program.graph_module)
            elif node not in dependent_nodes:
                args, kwargs = fx.map_arg((node.args, node.kwargs), self._constants.__getitem__)
                self._constants[node] = node.target(*args, **kwargs)
            elif node.users:  # the others are assertions
                self._copies[node] = self._copy_node(node)
        self._graph.output(self._get_argument(output_node.args[0][-1]))
        graph_module = fx.GraphModule(self._attributes, self._graph)
        graph_module.graph.eliminate_dead_code()
        graph_module.recompile()
        return graph_module.eval()

    def _copy_node(self, node: fx.Node) -> fx.Node:
        if node.target is aten.sym_size.int:
            # Reading a size from the tensor would keep that tensor live across every split point.
            factor = node.meta["val"].node.expr / self._input_node.meta["val"].shape[0].node.expr
            if factor.is_Integer:
                return self._graph.call_function(operator.mul, (self._batch_size, int(factor)))
        stack = {key: name for key, (name, _) in node.meta.get("nn_module_stack", {}).items() if name in self._modules}
        module_name = next(reversed(stack.values()), "")
        if self._is_whole_layer(node, self._modules[module_name]):
            self._attributes[module_name] = self._modules[module_name]
            copy = self._graph.call_module(module_name, fx.map_arg(node.args[:1], self._get_argument))
        elif node.target is aten.copy.default:  # it has no derivative
            destination, source = fx.map_arg(node.args[:2], self._get_argument)
            converted = self._graph.call_function(aten.type_as.default, (source, destination))
            copy = self._graph.call_function(aten.expand_as.default, (converted, destination))
        else:
            target: Any = aten.reshape.default if node.target is aten.view.default else node.target
            copy = self._graph.call_function(target, *fx.map_arg((node.args, node.kwargs), self._get_argument))
        self.module_stacks[copy] = stack
        return copy

    def _is_whole_layer(self, node: fx.Node, module: nn.Module) -> bool:
        return (
            node.target is _LAYER_OPERATORS.get(type(module))
            and getattr(module, "padding_mode", "zeros") == "zeros"
            and not (module._forward_hooks or module._forward_pre_hooks)
        )

    def _get_argument(self, node: fx.Node) -> Any:
        if node not in self._copies:
            value = self._constants[node]
            if isinstance(value, torch.Tensor):
                value = nn.Parameter(value, requires_grad=False)
            elif not isinstance(value, nn.Module):
                return value
            self._attributes[f"constant_{node.name}"] = value
            self._copies[node] = self._graph.get_attr(f"constant_{node.name}")
        return self._copies[node]


def _find_module_outputs(graph: fx.Graph, module_stacks: Mapping[fx.Node, Mapping[str, str]]) -> ModuleOutputs:
    """Take a call's output to be the node within it that is used outside it."""
    outputs_by_call: dict[tuple[str, str], list[fx.Node]] = defaultdict(list)
    for node in graph.nodes:
        for key, name in module_stacks.get(node, {}).items():
            is_used_outside = any(key not in module_stacks.get(user, {}) for user in node.users)
            if is_used_outside and not _is_size(node):
                outputs_by_call[key, name].append(node)
    module_outputs: dict[str, list[fx.Node | None]] = defaultdict(list)
    for (_, name), outputs in outputs_by_call.items():
        module_outputs[name].append(outputs[0] if len(outputs) == 1 else None)
    return dict(module_outputs)


def _is_size(node: fx.Node) -> bool:
    """Return whether `node` is arithmetic on sizes, which the exporter shares between modules."""
    return node.target is aten.sym_size.int or node.target in (operator.mul, operator.add, operator.floordiv)
