"""Convolutions whose weights are prepacked for oneDNN, which speeds up small batches on x86 CPUs."""

import torch
from torch import nn

# Up to these batch sizes, reordering the weights takes longer than the arithmetic.
_MAX_PREPACKED_BATCH_SIZE = {torch.bfloat16: 32, torch.float32: 8}


def has_onednn_kernels(device: torch.device) -> bool:
    """Return whether `device` is an x86 CPU on which torch can use oneDNN."""
    return (
        device.type == "cpu"
        and torch.backends.mkldnn.is_available()
        and "AVX" in torch.backends.cpu.get_cpu_capability()
    )


def can_prepack(conv: nn.Conv2d, device: torch.device) -> bool:
    """Return whether `PrepackedConv` and `Int8Conv` support `conv` on `device`."""
    return has_onednn_kernels(device) and conv.padding_mode == "zeros" and not isinstance(conv.padding, str)


class PrepackedConv(nn.Module):
    """A convolution that reorders its weights for oneDNN once.

    torch reorders them on every call, which dominates the latency of a single prediction.

    Args:
        conv: The convolution, with channels-last weights.
        input_shape: The shape of a typical input batch.
        fallback: An equivalent module, for large batches and for inputs that require a gradient.
    """

    def __init__(self, conv: nn.Conv2d, input_shape: torch.Size, fallback: nn.Module) -> None:
        super().__init__()
        self.fallback = fallback
        self.bias = conv.bias
        self._geometry = (conv.padding, conv.stride, conv.dilation, conv.groups)
        self._weight = torch.ops.mkldnn._reorder_convolution_weight(conv.weight, *self._geometry, [1, *input_shape[1:]])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.requires_grad or len(x) > _MAX_PREPACKED_BATCH_SIZE[x.dtype]:
            return self.fallback(x)
        return torch.ops.mkldnn._convolution_pointwise(x, self._weight, self.bias, *self._geometry, "none", [], "")
