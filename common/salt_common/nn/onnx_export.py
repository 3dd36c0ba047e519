"""Exports a torch module as ONNX."""

import io
import warnings

import torch
from torch import nn

from salt_common.onnx.validation import INPUT_NAME

_OUTPUT_NAME = "output"
_MAX_FOLDED_ELEMENTS = 1 << 24


def export_onnx(module: nn.Module, example: torch.Tensor) -> bytes:
    """Export a module with one input and one output, for any batch size.

    Args:
        module: The module, which is switched to evaluation mode.
        example: An input with a batch size of 2 or more.

    Returns:
        The serialized graph. It contains no file path or source code, and is the same in every process.
    """
    # torch.export became the default exporter in 2.9. A Jetson's torch may be older.
    export = _export_program if torch.__version__ >= "2.9.0a0" else _export_torchscript
    return export(module.eval(), example)


def _export_program(module: nn.Module, example: torch.Tensor) -> bytes:
    import onnxscript.optimizer

    program = torch.onnx.export(
        module,
        (example,),
        dynamo=True,
        verbose=False,  # otherwise it prints its progress to stdout
        optimize=False,
        opset_version=18,
        input_names=[INPUT_NAME],
        output_names=[_OUTPUT_NAME],
        dynamic_shapes=({0: torch.export.Dim.DYNAMIC},),
    )
    assert program is not None
    # The default limits leave large constants unfolded, with operators such as ScatterND that a client rejects.
    onnxscript.optimizer.optimize(
        program.model, input_size_limit=_MAX_FOLDED_ELEMENTS, output_size_limit=_MAX_FOLDED_ELEMENTS
    )
    model = program.model_proto
    graph = model.graph
    del graph.value_info[:]
    for message in (model, graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        message.ClearField("metadata_props")  # stack traces, with the vendor's file paths and source lines
        message.ClearField("doc_string")
    for value in (*graph.input, *graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    return model.SerializeToString()


def _export_torchscript(module: nn.Module, example: torch.Tensor) -> bytes:
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # TracerWarning and deprecation notices
        torch.onnx.export(
            module,
            (example,),
            file,  # type: ignore[arg-type]
            verbose=False,  # otherwise the graph contains the exporter's file paths
            opset_version=17,
            input_names=[INPUT_NAME],
            output_names=[_OUTPUT_NAME],
            dynamic_axes={INPUT_NAME: {0: "batch"}, _OUTPUT_NAME: {0: "batch"}},
        )
    return file.getvalue()
