"""Export of a torch module as ONNX."""

import numpy as np
import onnx
import torch
from torch import nn

from salt_common.nn.onnx_export import export_onnx
from salt_common.onnx.session import OnnxGraph


class RelativePositionBias(nn.Module):
    """Indexes a table with a large constant, as BEiT's attention does."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(50, 2))
        self.register_buffer("index", torch.randint(50, (200 * 200,)))

    def forward(self, x):
        return x + self.table[self.index].view(200, 200, 2).permute(2, 0, 1)


def test_constant_indexing_is_folded_and_no_source_is_included():
    module = RelativePositionBias().requires_grad_(False)
    inputs = torch.randn(3, 2, 200, 200)
    content = export_onnx(module, inputs[:2])
    for batch in (inputs[:1], inputs):
        np.testing.assert_allclose(OnnxGraph(content, "cpu")(batch.numpy()), module(batch), atol=1e-6)
    assert b"test_onnx_export" not in content
    assert b"self.table" not in content
    assert onnx.load_from_string(content).ir_version <= 10  # the newest that onnxruntime 1.18 loads
