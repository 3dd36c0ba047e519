"""Small files that would take unbounded time or memory. Each is rejected before a runtime loads it."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.helper import make_node

import salt_client
from salt_common.errors import InputError, LimitError
from salt_common.onnx.session import OnnxGraph
from salt_common.onnx.validation import CheckedGraph, check_graph

INPUT_SHAPE = (1, 4, 4)


def create_graph(nodes, **constants):
    """Return a model that adds the mean of the tensor "result" of `nodes` to its input."""
    value_infos = [
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *INPUT_SHAPE])
        for name in ("input", "output")
    ]
    output_nodes = [
        make_node("ReduceMean", ["result"], ["mean"], keepdims=0),
        make_node("Add", ["input", "mean"], ["output"]),
    ]
    initializers = [numpy_helper.from_array(np.array(value), name) for name, value in constants.items()]
    graph = helper.make_graph([*nodes, *output_nodes], "graph", value_infos[:1], value_infos[1:], initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def create_chain(operator, count, side):
    """Return a model that applies `operator` to a side × side matrix `count` times."""
    names = [*(f"step{index}" for index in range(count)), "result"]
    nodes = [make_node(operator, [names[index]] * 2, [names[index + 1]]) for index in range(count)]
    return create_graph([make_node("ConstantOfShape", ["shape"], [names[0]]), *nodes], shape=[side, side])


def create_input_chain(count):
    """Return a chain of `count` operations on tensors that depend on the input, and so are freed."""
    names = [*(f"step{index}" for index in range(count)), "result"]
    nodes = [make_node("Relu", [names[index]], [names[index + 1]]) for index in range(count)]
    return create_graph([make_node("Expand", ["input", "shape"], [names[0]]), *nodes], shape=[1, 1 << 22, 4, 4])


def create_batch_dependent_graph():
    """Return a model that allocates one element for one sample, and 4 GiB more for each additional sample."""
    nodes = [
        make_node("Shape", ["input"], ["batch_size"], end=1),
        make_node("Sub", ["batch_size", "one"], ["extra"]),
        make_node("Mul", ["extra", "huge"], ["product"]),
        make_node("Add", ["product", "one"], ["shape"]),
        make_node("ConstantOfShape", ["shape"], ["result"], value=numpy_helper.from_array(np.ones(1, np.float32))),
    ]
    return create_graph(nodes, one=[1], huge=[1 << 30])


OVERSIZED_GRAPHS = {
    "constant": (lambda: create_chain("Add", 1, 1 << 20), "activations"),
    "many constants": (lambda: create_chain("Add", 20, 1 << 12), "activations"),
    "matrix products": (lambda: create_chain("MatMul", 4, 1 << 12), "multiply-adds"),
    "elementwise operations": (lambda: create_input_chain(100), "element accesses"),
    "nodes": (lambda: create_chain("Add", 20_000, 1), "nodes"),
    "padding": (
        lambda: create_graph(
            [make_node("Conv", ["input", "weight"], ["result"], pads=[1 << 16] * 4)],
            weight=np.ones((1, 1, 1, 1), np.float32),
        ),
        "activations",
    ),
    "einsum": (
        lambda: create_graph(
            [
                make_node("ConstantOfShape", ["shape"], ["matrix"]),
                make_node("Einsum", ["matrix", "matrix"], ["result"], equation="ij,kl->ik"),
            ],
            shape=[1 << 10, 1 << 10],
        ),
        "multiply-adds",
    ),
    "transposed convolution": (
        lambda: create_graph(
            [
                make_node("ConstantOfShape", ["shape"], ["image"]),
                make_node("ConvTranspose", ["image", "image"], ["result"]),
            ],
            shape=[1, 1, 1 << 10, 1 << 10],
        ),
        "activations",
    ),
    "pooling window": (
        lambda: create_graph([make_node("MaxPool", ["input"], ["result"], kernel_shape=[999] * 2, pads=[998] * 4)]),
        "element accesses",
    ),
    "resizing": (
        lambda: create_graph(
            [make_node("Resize", ["input", "", "scales"], ["result"])], scales=np.float32([1, 1, 1e5, 1e5])
        ),
        "activations",
    ),
}


@pytest.mark.parametrize("name", OVERSIZED_GRAPHS)
def test_graph_over_a_limit_is_rejected(name):
    create_model, quantity = OVERSIZED_GRAPHS[name]
    content = create_model().SerializeToString()
    # check_graph is first because it runs nothing, even if a limit is broken.
    for load in (check_graph, OnnxGraph):
        with pytest.raises(LimitError, match=f"{quantity}.* over the limit"):
            load(content)


@pytest.mark.parametrize("field", ["head", "exported"])
def test_predictor_rejects_an_adapters_graph_over_a_limit(model, training_result, field):
    content = OVERSIZED_GRAPHS["padding"][0]().SerializeToString()
    with pytest.raises(LimitError, match="activations"):
        salt_client.Predictor(model, replace(training_result.adapter, **{field: content}))


def test_size_that_depends_on_input_values_is_rejected_despite_a_declared_shape():
    nodes = [
        make_node("Reshape", ["input", "flat"], ["values"]),
        make_node("ReduceMax", ["values"], ["largest"]),
        make_node("Cast", ["largest"], ["shape"], to=onnx.TensorProto.INT64),
        make_node("ConstantOfShape", ["shape"], ["result"]),
    ]
    model = create_graph(nodes, flat=[-1])
    model.graph.value_info.append(helper.make_tensor_value_info("result", onnx.TensorProto.FLOAT, [1]))
    with pytest.raises(InputError, match="unknown until it runs"):
        check_graph(model.SerializeToString())


def test_file_of_many_empty_messages_is_rejected_before_it_is_parsed():
    empty_opset_entry = b"\x42\x00"
    with pytest.raises(LimitError, match="protobuf fields"):
        check_graph(create_chain("Add", 1, 1).SerializeToString() + empty_opset_entry * 300_000)


def test_batch_over_a_limit_runs_in_chunks_within_it():
    content = create_batch_dependent_graph().SerializeToString()
    batch = np.arange(48, dtype=np.float32).reshape(3, *INPUT_SHAPE)
    assert [chunk.stop - chunk.start for chunk, _ in CheckedGraph(content).plan_batch(batch.shape)] == [1, 1, 1]
    np.testing.assert_array_equal(OnnxGraph(content)(batch), batch + 1)


def test_shape_arithmetic_of_both_exporters_is_accepted():
    """The TorchScript exporter computes "same" padding in floats, and torch.export indexes with Range."""
    nodes = [
        make_node("Shape", ["input"], ["width"], start=3),
        make_node("Cast", ["width"], ["real_width"], to=onnx.TensorProto.FLOAT),
        make_node("Pow", ["real_width", "half"], ["root"]),
        make_node("Ceil", ["root"], ["rounded"]),
        make_node("Cast", ["rounded"], ["integer"], to=onnx.TensorProto.INT64),
        make_node("Clip", ["integer", "zero"], ["clipped"]),
        make_node("Squeeze", ["clipped"], ["count"]),
        make_node("Range", ["zero", "count", "one"], ["indices"]),
        make_node("Gather", ["input", "indices"], ["result"], axis=3),
    ]
    content = create_graph(nodes, half=np.float32(0.5), zero=0, one=1).SerializeToString()
    batch = np.broadcast_to(np.arange(4, dtype=np.float32), (1, *INPUT_SHAPE))
    np.testing.assert_array_equal(OnnxGraph(content)(batch), batch + 0.5)
