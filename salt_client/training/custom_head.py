"""Serializes the head that an adapter is trained on, so that it can be saved with the adapter."""

from collections.abc import Callable

import torch
from torch import nn

from salt_client.inference.split_model import SplitModel
from salt_client.remote.head import OnnxHead, are_heads_equivalent, download_head
from salt_common.errors import InputError, summarize_error
from salt_common.nn.devices import select_device
from salt_common.nn.onnx_export import export_onnx


class _CallableModule(nn.Module):
    """Wraps a callable, because the ONNX exporter accepts only modules."""

    def __init__(self, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.function(inputs)


def serialize_head(model: SplitModel) -> bytes:
    """Return `model`'s head as ONNX: the server's file, unless `connect` was given a head that differs from it.

    Raises:
        InputError: The custom head cannot be exported, or its export computes other features.
    """
    model_info = model.description

    def matches_head(content: bytes) -> bool:
        return are_heads_equivalent(model.head_function, OnnxHead(content, model_info, model.device), model_info)

    content = download_head(model.tail_client.transport)
    if model.custom_head is None or matches_head(content):
        return content
    example_input = torch.zeros(2, *model_info.preprocessing.input_size, device=select_device(model.device))
    feature_shape = model.head_function(example_input.cpu().numpy()).shape[1:]
    if feature_shape != model.feature_shape:
        raise InputError(
            f"The head given to connect() returns features of shape {feature_shape}, and the split {model_info.split} "
            f"has {model.feature_shape}.\nGive the head of that split."
        )
    try:
        content = export_onnx(_CallableModule(model.custom_head), example_input)
        if not matches_head(content):
            raise ValueError("its export computes other features")
    except Exception as error:  # the exporter runs the caller's code, which can raise anything
        raise InputError(
            f"The head given to connect() cannot be saved with an adapter as ONNX: {summarize_error(error)}.\n"
            "Give a deterministic head of torch operations, or train in a custom loop with model.tail."
        ) from error
    return content
