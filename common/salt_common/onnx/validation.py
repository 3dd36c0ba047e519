"""Checks an ONNX file from a peer against an operator allow-list and the cost limits."""

import math

import onnx
from google.protobuf.message import DecodeError

from salt_common.errors import LimitError
from salt_common.limits import MAX_HEAD_BYTES
from salt_common.onnx.limits import (
    MAX_ACTIVATION_BYTES,
    GraphPlan,
    Shape,
    check_encoded_size,
    check_limit,
    create_graph_error,
    plan_graph,
)

INPUT_NAME = "input"

# Tensor arithmetic only: no operator that loops, branches, or reads a file.
_ALLOWED_OPERATORS = frozenset(
    """
    Abs Add And AveragePool BatchNormalization Cast Ceil Clip Concat Constant ConstantOfShape Conv ConvTranspose Cos
    DepthToSpace Div Einsum Elu Equal Erf Exp Expand Flatten Floor Gather GatherND Gelu Gemm GlobalAveragePool
    GlobalMaxPool Greater GreaterOrEqual HardSigmoid HardSwish Identity InstanceNormalization IsNaN LayerNormalization
    LeakyRelu Less LessOrEqual Log MatMul Max MaxPool Min Mish Mod Mul Neg Not Or Pad Pow PRelu Range Reciprocal
    ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum Relu Reshape Resize Shape Sigmoid Sign Sin Slice Softmax
    Softplus SpaceToDepth Split Sqrt Squeeze Sub Tanh Tile Transpose Unsqueeze Where
    """.split()  # noqa: SIM905
)

_ALLOWED_ATTRIBUTE_FIELDS = frozenset({"name", "type", "f", "i", "s", "t", "floats", "ints"})


class CheckedGraph:
    """An ONNX file that is self-contained, straight-line arithmetic on one input, and within limits for one sample.

    Args:
        content: The serialized model.

    Attributes:
        model: The parsed file, without the shapes that it declared for its output and intermediate tensors.
        output_shape: The shape of one sample's output.

    Raises:
        InputError: The file is not valid, or uses a feature that is not allowed.
        LimitError: One sample would exceed a limit in `salt_common.onnx.limits`.
    """

    def __init__(self, content: bytes) -> None:
        self.model = _parse_model(content)
        graph = self.model.graph
        dimensions = graph.input[0].type.tensor_type.shape.dim
        self._input_shape = tuple(size.dim_value for size in dimensions[1:])
        if min(self._input_shape, default=0) < 1:
            raise create_graph_error("does not declare the shape of one sample")
        # A runtime would compute with a declared size, instead of the size that was checked.
        dimensions[0].dim_param = "batch"
        graph.output[0].type.tensor_type.ClearField("shape")
        graph.ClearField("value_info")
        plan = plan_graph(self.model, (1, *self._input_shape))
        self._plans: dict[int, GraphPlan | None] = {1: plan}
        self.output_shape = plan.shapes[graph.output[0].name][1:]

    def plan_batch(self, batch_shape: Shape) -> list[tuple[slice, GraphPlan]]:
        """Divide a batch into chunks that are each within the limits, and return each one's range and plan.

        Raises:
            InputError: `batch_shape` does not match the graph's input, or the graph is not valid at that batch size.
            LimitError: The output for the whole batch is too large.
        """
        if batch_shape[1:] != self._input_shape or batch_shape[0] < 1:
            raise create_graph_error(f"takes samples of shape {self._input_shape}, not a batch of shape {batch_shape}")
        check_limit("bytes of output", 4 * batch_shape[0] * math.prod(self.output_shape), MAX_ACTIVATION_BYTES)
        return self._plan_range(0, batch_shape[0])

    def _plan_range(self, start: int, stop: int) -> list[tuple[slice, GraphPlan]]:
        batch_size = stop - start
        if batch_size not in self._plans:
            self._plans[batch_size] = self._create_plan(batch_size)
        plan = self._plans[batch_size]
        if plan:
            return [(slice(start, stop), plan)]
        middle = start + batch_size // 2
        return self._plan_range(start, middle) + self._plan_range(middle, stop)

    def _create_plan(self, batch_size: int) -> GraphPlan | None:
        """Return None if `batch_size` exceeds a limit. A graph's cost need not be proportional to it."""
        try:
            plan = plan_graph(self.model, (batch_size, *self._input_shape))
        except LimitError:
            return None
        if plan.shapes[self.model.graph.output[0].name][1:] != self.output_shape:
            raise create_graph_error("has an output shape that depends on the batch size")
        return plan


def check_graph(content: bytes) -> None:
    """Validate `content` without running it. Raise InputError or LimitError as `CheckedGraph` does."""
    CheckedGraph(content)


def _parse_model(content: bytes) -> onnx.ModelProto:
    if len(content) > MAX_HEAD_BYTES:
        raise LimitError(f"The head is over {MAX_HEAD_BYTES >> 20} MiB. Serve the model at an earlier split.")
    try:
        check_encoded_size(content)
        model = onnx.load_from_string(content)
    except (DecodeError, UnicodeDecodeError) as error:
        raise create_graph_error("is not valid") from error
    _check_allowed_features(model)
    return model


def _check_allowed_features(model: onnx.ModelProto) -> None:
    graph = model.graph
    if model.functions or model.training_info or graph.sparse_initializer:
        raise create_graph_error("defines functions, training steps or sparse tensors")
    if [value.name for value in graph.input] != [INPUT_NAME] or len(graph.output) != 1:
        raise create_graph_error("does not have one input and one output")
    tensors = list(graph.initializer)
    for node in graph.node:
        if node.domain or node.op_type not in _ALLOWED_OPERATORS:
            raise create_graph_error(f"uses the operator {node.op_type[:40]!r}, which is not allowed")
        for attribute in node.attribute:
            if any(field.name not in _ALLOWED_ATTRIBUTE_FIELDS for field, _ in attribute.ListFields()):
                raise create_graph_error("has a subgraph, or another attribute that is not allowed")
            tensors.append(attribute.t)
    if any(tensor.data_location or tensor.external_data for tensor in tensors):
        raise create_graph_error("refers to data in other files")
