"""Bounds the time and memory that an ONNX graph from a peer can take, without running it."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper, shape_inference

from salt_common.errors import InputError, LimitError, summarize_error
from salt_common.utils.wire_format import iterate_fields

MAX_NODES = 16_384
MAX_MULTIPLY_ADDS = 200_000_000_000
MAX_ELEMENT_ACCESSES = 4_000_000_000
MAX_ACTIVATION_BYTES = 1 << 30
MAX_RANK = 16
MAX_FIELDS = 250_000
MAX_STRUCTURE_BYTES = 16 << 20

_MAX_FOLDED_ELEMENTS = 64  # enough for any shape, padding or list of axes
_ELEMENT_SIZES = {
    getattr(TensorProto, name): helper.tensor_dtype_to_np_dtype(getattr(TensorProto, name)).itemsize
    for name in ("BOOL", "INT8", "UINT8", "INT32", "INT64", "FLOAT16", "FLOAT", "DOUBLE")
}
_WINDOW_OPERATORS = ("MaxPool", "AveragePool")
_CEIL_MODE_OPSET = 22  # the first whose shape inference omits, as runtimes do, a window that starts in the padding

Shape = tuple[int, ...]


@dataclass(frozen=True)
class GraphPlan:
    """The result of shape inference on a graph, for one input shape.

    Attributes:
        shapes: The shape of each tensor, by name.
        constants: The small tensors that do not depend on the input's values. They include every shape operand.
    """

    shapes: dict[str, Shape]
    constants: dict[str, NDArray]


def create_graph_error(reason: str, error_type: type[Exception] = InputError) -> Exception:
    """Return the error for an ONNX file that is rejected. `reason` continues "The ONNX file"."""
    return error_type(f"The ONNX file {reason}. Export it again, or serve the model at another split.")


def check_limit(quantity: str, value: int, limit: int) -> None:
    """Raise LimitError if `value`, a count of `quantity`, exceeds `limit`."""
    if value > limit:
        raise create_graph_error(f"needs at least {value:,} {quantity}, over the limit of {limit:,}", LimitError)


def check_encoded_size(content: bytes) -> None:
    """Bound the memory for parsing `content`, since a two-byte protobuf field can expand to hundreds of bytes.

    Raises:
        LimitError: It has over `MAX_FIELDS` fields, or over `MAX_STRUCTURE_BYTES` besides raw tensor data.
        DecodeError: It is not a protobuf message.
    """
    byte_count = 0
    for field_count, field in enumerate(iterate_fields(content, onnx.ModelProto.DESCRIPTOR), start=1):
        check_limit("protobuf fields", field_count, MAX_FIELDS)
        if field.descriptor is None or field.descriptor.name != "raw_data":
            byte_count += field.payload_bytes
    check_limit("bytes besides its weights", byte_count, MAX_STRUCTURE_BYTES)


def plan_graph(model: onnx.ModelProto, input_shape: Sequence[int]) -> GraphPlan:
    """Infer every tensor's shape for one call, and check the call's cost. Declared shapes are ignored.

    Args:
        model: A graph with one input, no subgraph, and nodes in topological order.
        input_shape: The shape of the float32 input, batch size included.

    Raises:
        LimitError: The call would exceed a limit of this module.
        InputError: The graph is not valid, or a tensor's shape depends on the input's values.
    """
    check_limit("nodes", len(model.graph.node), MAX_NODES)
    try:
        with np.errstate(all="raise", under="ignore"):
            return _Planner(model).create_plan(tuple(input_shape))
    except (InputError, LimitError):
        raise
    except Exception as error:  # onnx's exceptions have no narrower base class
        raise create_graph_error(f"is not valid ({summarize_error(error)})") from error


class _Planner:
    """Visits the nodes in order, inferring shapes, folding small constants and summing costs."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._graph = model.graph
        (self._opset,) = (entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
        if self._opset < 13:  # older operators take as attributes what _CONSTANT_OPERATORS reads from inputs
            raise create_graph_error(f"has opset {self._opset}, and 13 is the minimum")
        self._types: dict[str, onnx.TypeProto] = {}
        self._shapes: dict[str, Shape] = {}
        self._constants: dict[str, NDArray] = {}

    def create_plan(self, input_shape: Shape) -> GraphPlan:
        graph = self._graph
        for tensor in graph.initializer:
            self._define_constant(tensor.name, tensor)
        input_name = graph.input[0].name
        activation_bytes = self._define_tensor(input_name, TensorProto.FLOAT, input_shape)
        # A runtime computes tensors that do not depend on the input when it loads the graph, and keeps them.
        releasable_bytes = {input_name: activation_bytes}
        last_uses = {name: index for index, node in enumerate(graph.node) for name in node.input}
        multiply_adds = 0
        element_accesses = 0
        for index, node in enumerate(graph.node):
            attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
            if node.op_type == "Constant" and "value" in attributes:
                self._define_constant(node.output[0], attributes["value"])
                continue
            output_bytes = self._infer_outputs(node)
            activation_bytes += sum(output_bytes.values())
            multiply_adds += self._count_multiply_adds(node, attributes)
            element_accesses += self._count_element_accesses(node, attributes)
            check_limit("bytes of activations at once", activation_bytes, MAX_ACTIVATION_BYTES)
            check_limit("multiply-adds", multiply_adds, MAX_MULTIPLY_ADDS)
            check_limit("tensor element accesses", element_accesses, MAX_ELEMENT_ACCESSES)
            self._fold_node(node, attributes)
            if node.op_type != "Shape" and any(name in releasable_bytes for name in node.input):
                releasable_bytes |= output_bytes
            activation_bytes -= sum(releasable_bytes.get(name, 0) for name in {*node.input} if last_uses[name] == index)
        if self._shapes[graph.output[0].name][:1] != input_shape[:1]:
            raise create_graph_error("does not give one output for each sample")
        return GraphPlan(self._shapes, self._constants)

    def _define_tensor(self, name: str, element_type: int, shape: Shape) -> int:
        """Record the tensor's type and shape, and return its size in bytes."""
        check_limit("axes in a tensor", len(shape), MAX_RANK)
        if name in self._shapes:
            raise create_graph_error(f"defines the tensor {name[:40]!r} twice")
        if element_type not in _ELEMENT_SIZES:
            raise create_graph_error(f"defines {name[:40]!r} with element type {element_type}, which is not allowed")
        if min(shape, default=0) < 0:
            raise create_graph_error(f"defines {name[:40]!r} with a negative size, in shape {shape}")
        self._shapes[name] = shape
        self._types[name] = helper.make_tensor_type_proto(element_type, shape)
        return self._count_elements(name) * _ELEMENT_SIZES[element_type]

    def _define_constant(self, name: str, tensor: TensorProto) -> None:
        byte_count = self._define_tensor(name, tensor.data_type, tuple(tensor.dims))
        check_limit("bytes for a constant", byte_count, MAX_ACTIVATION_BYTES)
        if self._count_elements(name) <= _MAX_FOLDED_ELEMENTS:
            self._constants[name] = numpy_helper.to_array(tensor)

    def _infer_outputs(self, node: onnx.NodeProto) -> dict[str, int]:
        """Define the node's outputs, and return the size of each in bytes."""
        opset = max(self._opset, _CEIL_MODE_OPSET) if node.op_type in _WINDOW_OPERATORS else self._opset
        input_names = set(filter(None, node.input))
        output_types = shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op_type, opset),
            node,
            {name: self._types[name] for name in input_names},
            {name: numpy_helper.from_array(self._constants[name]) for name in input_names if name in self._constants},
            opset_imports=[helper.make_opsetid("", opset)],
        )
        output_bytes = {}
        for name in filter(None, node.output):
            tensor_type = output_types.get(name, onnx.TypeProto()).tensor_type
            dimensions = tensor_type.shape.dim
            if not tensor_type.HasField("shape") or not all(size.HasField("dim_value") for size in dimensions):
                raise create_graph_error(f"has a {node.op_type} whose output size is unknown until it runs")
            shape = tuple(size.dim_value for size in dimensions)
            output_bytes[name] = self._define_tensor(name, tensor_type.elem_type, shape)
        return output_bytes

    def _fold_node(self, node: onnx.NodeProto, attributes: dict[str, Any]) -> None:
        """Compute the node's output if it is small and does not depend on the input's values."""
        name = node.output[0]
        if self._count_elements(name) > _MAX_FOLDED_ELEMENTS:
            return
        dtype = helper.tensor_dtype_to_np_dtype(self._types[name].tensor_type.elem_type)
        try:
            value = self._compute_constant(node, attributes)
            if value is not None:
                self._constants[name] = np.asarray(value).astype(dtype).reshape(self._shapes[name])
        except FloatingPointError:
            if dtype.kind != "f":  # an integer division by zero can end the process
                raise

    def _compute_constant(self, node: onnx.NodeProto, attributes: dict[str, Any]) -> Any:
        if node.op_type == "Shape":
            return self._shapes[node.input[0]][attributes.get("start", 0) : attributes.get("end")]
        if node.op_type in _CONSTANT_OPERATORS and all(name in self._constants for name in filter(None, node.input)):
            return _CONSTANT_OPERATORS[node.op_type](*map(self._constants.get, node.input), **attributes)
        return None

    def _count_elements(self, name: str) -> int:
        """Count an empty axis as 1, since a kernel may still loop over the others."""
        return math.prod(max(size, 1) for size in self._shapes[name])

    def _count_multiply_adds(self, node: onnx.NodeProto, attributes: dict[str, Any]) -> int:
        if node.op_type == "Einsum":
            return self._count_einsum_terms(node, attributes["equation"].decode())
        if node.op_type == "ConvTranspose":
            return self._count_elements(node.input[0]) * math.prod(self._shapes[node.input[1]][1:])
        if node.op_type == "Conv":
            terms_per_output = math.prod(self._shapes[node.input[1]][1:])
        elif node.op_type == "MatMul":
            terms_per_output = self._shapes[node.input[0]][-1]
        elif node.op_type == "Gemm":
            terms_per_output = self._count_elements(node.input[0]) // max(self._shapes[node.output[0]][0], 1)
        else:
            return 0
        return terms_per_output * self._count_elements(node.output[0])

    def _count_einsum_terms(self, node: onnx.NodeProto, equation: str) -> int:
        """Allow only two operands, since a runtime's intermediate products of more have no bound."""
        match = re.fullmatch(r"([a-zA-Z]+),([a-zA-Z]+)->[a-zA-Z]+", equation.replace(" ", ""))
        if not match:
            raise create_graph_error(f"has the Einsum {equation[:40]!r}, which is not a product of two tensors")
        sizes: dict[str, int] = {}
        for labels, name in zip(match.groups(), node.input, strict=True):
            for label, size in zip(labels, self._shapes[name], strict=True):
                if sizes.setdefault(label, size) != size:  # shape inference does not broadcast, but a runtime does
                    raise create_graph_error(f"has an Einsum whose axis {label!r} has two sizes")
        return math.prod(max(size, 1) for size in sizes.values())

    def _count_element_accesses(self, node: onnx.NodeProto, attributes: dict[str, Any]) -> int:
        input_count = sum(map(self._count_elements, filter(None, node.input)))
        output_count = sum(map(self._count_elements, filter(None, node.output)))
        if node.op_type == "Shape":
            return output_count
        if node.op_type in _WINDOW_OPERATORS:
            input_count += output_count * math.prod(attributes["kernel_shape"])
        elif node.op_type == "ConvTranspose":  # a runtime expands each input position to a whole kernel
            batch_size, _, *spatial_shape = self._shapes[node.input[0]]
            column_count = math.prod(spatial_shape) * math.prod(self._shapes[node.input[1]][1:])
            check_limit("bytes of activations at once", 4 * column_count, MAX_ACTIVATION_BYTES)
            input_count += batch_size * column_count
        elif node.op_type == "Resize":
            input_count += 16 * output_count  # a bicubic window
        elif node.op_type in ("Max", "Min"):
            input_count += len(node.input) * output_count  # each operand is broadcast
        return input_count + output_count


def _fold_slice(x: NDArray, starts: NDArray, ends: NDArray, axes: Any = None, steps: Any = None) -> NDArray:
    slices = [slice(None)] * x.ndim
    for index, axis in enumerate(range(len(starts)) if axes is None else axes):
        slices[axis] = slice(starts[index], ends[index], None if steps is None else steps[index])
    return x[tuple(slices)]


def _fold_division(x: NDArray, y: NDArray) -> NDArray:
    return x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y  # integer division truncates


def _fold_power(x: NDArray, y: NDArray) -> NDArray | None:
    result = np.power(x, y, dtype=np.float64)
    return result if (result % 1 == 0).all() and (abs(result) < 1 << 24).all() else None  # others depend on libm


def _fold_fill(shape: NDArray, value: TensorProto | None = None) -> NDArray:
    return np.full(shape.tolist(), 0 if value is None else numpy_helper.to_array(value).item())


# The operators that exporters compute shapes with. Each gives the same bits in NumPy as in a runtime.
# The caller converts the result to the inferred type and shape.
_CONSTANT_OPERATORS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"), lambda x, *_, **__: x),
    "Abs": np.abs,
    "Add": np.add,
    "Ceil": np.ceil,
    "Clip": lambda x, low=None, high=None: x if low is None and high is None else np.clip(x, low, high),
    "Concat": lambda *arrays, axis: np.concatenate(arrays, axis),
    "Constant": lambda **values: next(iter(values.values())),
    "ConstantOfShape": _fold_fill,
    "Div": _fold_division,
    "Equal": np.equal,
    "Expand": lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape))),
    "Floor": np.floor,
    "Gather": lambda x, indices, axis=0: np.take(x, indices, axis),
    "Greater": np.greater,
    "Less": np.less,
    "Max": lambda *arrays: np.max(np.broadcast_arrays(*arrays), axis=0),
    "Min": lambda *arrays: np.min(np.broadcast_arrays(*arrays), axis=0),
    "Mod": lambda x, y, fmod=0: np.fmod(x, y) if fmod else np.mod(x, y),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Pow": _fold_power,
    "Range": lambda start, stop, step: np.arange(start, stop, step) if start.dtype.kind == "i" else None,
    "Reciprocal": np.reciprocal,
    "Slice": _fold_slice,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Transpose": lambda x, perm=None: np.transpose(x, perm),
    "Where": np.where,
}
