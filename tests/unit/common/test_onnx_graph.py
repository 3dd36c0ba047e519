"""The ONNX operator allow-list, and the selection of execution providers."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from salt_common.errors import InputError, LimitError
from salt_common.onnx.session import OnnxGraph

TENSORRT, CUDA, CPU = (f"{name}ExecutionProvider" for name in ("Tensorrt", "CUDA", "CPU"))
ONES = np.ones((1, 2), np.float32)


def create_scaling_model(factor=2):
    input_info = helper.make_tensor_value_info("input", onnx.TensorProto.FLOAT, ["n", 2])
    output_info = helper.make_tensor_value_info("output", onnx.TensorProto.FLOAT, ["n", 2])
    initializer = numpy_helper.from_array(np.full(2, factor, np.float32), "factor")
    node = helper.make_node("Mul", ["input", "factor"], ["output"])
    graph = helper.make_graph([node], "scaling", [input_info], [output_info], [initializer])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def set_external_data(tensor):
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="weights.bin")


def test_arithmetic_graph_runs():
    assert OnnxGraph(create_scaling_model().SerializeToString())(np.ones((3, 2), np.float32)).tolist() == [[2, 2]] * 3


@pytest.mark.parametrize(
    ("modify_model", "message"),
    [
        (lambda model: set_external_data(model.graph.initializer[0]), "other files"),
        (lambda model: set_external_data(model.graph.node[0].attribute.add(name="value").t), "other files"),
        (
            lambda model: model.graph.node[0].attribute.add(name="body").g.CopyFrom(create_scaling_model().graph),
            "subgraph",
        ),
        (lambda model: setattr(model.graph.node[0], "op_type", "Loop"), "Loop"),
        (lambda model: setattr(model.graph.node[0], "domain", "com.microsoft"), "not allowed"),
        (lambda model: model.functions.add(name="Mul"), "functions"),
        (lambda model: model.graph.sparse_initializer.add(), "sparse"),
        (lambda model: model.graph.input.add(name="more"), "one input"),
    ],
)
def test_feature_outside_the_allow_list_is_rejected(modify_model, message):
    model = create_scaling_model()
    modify_model(model)
    with pytest.raises(InputError, match=message):
        OnnxGraph(model.SerializeToString())


class SimulatedGpuBuild:
    """Offers GPU providers below onnxruntime's Python layer, and computes on the CPU.

    `attempts` has the providers of each session. Like a GPU build, it raises for a provider with missing libraries.
    """

    def __init__(self, monkeypatch):
        self.attempts = []
        self.missing_providers = set()
        create_session = onnxruntime.InferenceSession._create_inference_session

        def create_cpu_session(session, providers, *arguments):
            options = dict((entry, {}) if isinstance(entry, str) else entry for entry in providers)
            self.attempts.append(options)
            session._fallback_providers = [CUDA, CPU]
            if self.missing_providers & options.keys():
                raise RuntimeError("Please install the libraries")
            create_session(session, [CPU], None)

        monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [TENSORRT, CUDA, "Azure", CPU])
        monkeypatch.setattr(onnxruntime.InferenceSession, "_create_inference_session", create_cpu_session)


@pytest.fixture
def gpu_build(monkeypatch):
    return SimulatedGpuBuild(monkeypatch)


def test_session_gets_the_providers_of_its_device(gpu_build):
    for device in ("cuda:1", "cpu"):
        assert OnnxGraph(create_scaling_model().SerializeToString(), device)(ONES).tolist() == [[2, 2]]
    device_ids = [[(name, options.get("device_id")) for name, options in entry.items()] for entry in gpu_build.attempts]
    assert device_ids == [[(TENSORRT, "1"), (CUDA, "1"), (CPU, None)], [(CPU, None)]]
    with pytest.raises(InputError, match="'gpu'"):
        OnnxGraph(create_scaling_model().SerializeToString(), "gpu")


def test_graphs_that_differ_only_in_weights_get_separate_engine_caches(gpu_build):
    for factor in (2, 3, 2):
        OnnxGraph(create_scaling_model(factor).SerializeToString())
    first, second, third = (Path(attempt[TENSORRT]["trt_engine_cache_path"]) for attempt in gpu_build.attempts)
    assert first == third != second
    assert second.is_dir()


def test_missing_tensorrt_falls_back_on_the_same_gpu_and_prints_nothing(gpu_build, capfd):
    gpu_build.missing_providers = {TENSORRT}
    assert OnnxGraph(create_scaling_model().SerializeToString(), "cuda:1")(ONES).tolist() == [[2, 2]]
    assert capfd.readouterr().out == ""
    assert gpu_build.attempts[-1] == {CUDA: {"device_id": "1"}, CPU: {}}


def test_provider_that_fails_on_the_first_call_falls_back_and_prints_nothing(gpu_build, capfd, monkeypatch):
    run_session = onnxruntime.InferenceSession.run

    def run_unless_tensorrt(*arguments):
        if TENSORRT in gpu_build.attempts[-1]:
            raise onnxruntime.capi.onnxruntime_pybind11_state.EPFail("Failed to build the engine")
        return run_session(*arguments)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", run_unless_tensorrt)
    assert OnnxGraph(create_scaling_model().SerializeToString())(ONES).tolist() == [[2, 2]]
    assert capfd.readouterr().out == ""


@given(st.data())
def test_corrupted_file_runs_or_is_rejected(data):
    content = bytearray(create_scaling_model().SerializeToString())
    for _ in range(data.draw(st.integers(1, 3))):
        content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    try:
        assert isinstance(OnnxGraph(bytes(content), "cpu")(np.ones((3, 2), np.float32)), np.ndarray)
    except (InputError, LimitError) as error:
        assert "ONNX file" in str(error)
