"""ONNX files that exceed a limit on size or cost."""

from functools import partial

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper
from onnx.helper import make_node

from benchmarks.limits.measurement import Case
from salt_common.onnx.session import OnnxGraph


def encode_graph(nodes: list[NodeProto], *tensors: TensorProto, **constants: list[int]) -> bytes:
    """The input has the shape (batch, 1), and the last node must write "output"."""
    ends = [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 1]) for name in ("input", "output")]
    initializers = [*tensors, *(numpy_helper.from_array(np.array(value), name) for name, value in constants.items())]
    graph = helper.make_graph(nodes, "graph", ends[:1], ends[1:], initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString()


def encode_chain(operator: str, shape: list[int], node_count: int) -> bytes:
    """Expand the input to `shape`, and apply the binary `operator` until the graph has `node_count` nodes."""
    names = [*map(str, range(node_count - 1)), "output"]
    nodes = [make_node(operator, [names[index]] * 2, [names[index + 1]]) for index in range(node_count - 1)]
    return encode_graph([make_node("Expand", ["input", "shape"], names[:1]), *nodes], shape=shape)


def encode_constant(element_count: int) -> bytes:
    tensor = TensorProto(name="constant", data_type=TensorProto.FLOAT, dims=[element_count])
    return encode_graph([make_node("Relu", ["input"], ["output"])], tensor)


def create_batch(batch_size: int) -> tuple[OnnxGraph, np.ndarray]:
    """Each sample has 1 MiB of output."""
    return OnnxGraph(encode_chain("Add", [1, 1 << 18], 2), "cpu"), np.zeros((batch_size, 1), np.float32)


_EMPTY_FIELD = b"\x42\x00"
_GRAPHS = {  # by the quantity that the error names
    "256 MiB": (((256 << 20) + 1, 1 << 30), bytes),
    "besides its weights": (
        ((16 << 20) + 1, 200 << 20),
        lambda size: ModelProto(doc_string="a" * size).SerializeToString(),
    ),
    "protobuf fields": ((250_001, 100_000_000), lambda field_count: _EMPTY_FIELD * field_count),
    "nodes": ((16_385, 45_000), partial(encode_chain, "Add", [1, 1])),
    "axes": ((17, 64), lambda rank: encode_chain("Add", [1] * rank, 2)),
    "multiply-adds": ((5849, 11_000), lambda side: encode_chain("MatMul", [1, side, side], 2)),
    # In the second graph, the limit is reached only after 16,000 nodes have been planned.
    "element accesses": ((1 << 26, 83_000), lambda size: encode_chain("Add", [1, size], 16_384)),
    "activations": ((1 << 28, 1 << 50), lambda size: encode_chain("Add", [1, size], 2)),
    "for a constant": (((1 << 28) + 1, 1 << 50), encode_constant),
}

GRAPH_CASES = [
    *(Case(f"ONNX {name}", *inputs, OnnxGraph, f"LimitError.*{name}") for name, inputs in _GRAPHS.items()),
    Case("ONNX output", (1025, 10**6), create_batch, lambda pair: pair[0](pair[1]), "LimitError.*bytes of output"),
]
