"""The frozen tail, which validates its optimized graphs and selects the precision of each call."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import fx, nn

from salt_common.codecs.quantization import QuantizedBatch
from salt_common.errors import InputError, summarize_error
from salt_common.limits import MAX_BATCH_SIZE
from salt_common.utils.typing import Floats
from salt_server.output_defenses import OutputDefense, apply_output_defenses
from salt_server.partitioning.traced_model import is_close
from salt_server.runtime.cpu import has_onednn_kernels
from salt_server.runtime.executor import Executor, ForwardPass
from salt_server.runtime.int8 import has_int8_layers

log = logging.getLogger(__name__)

_FLOAT32_TOLERANCE = 1e-2
_REDUCED_PRECISION_TOLERANCE = 0.1
_AUTOMATIC_INT8_TOLERANCE = 0.02  # about the error of bfloat16 in a ResNet
_CPU_BATCH_GRAPH_BYTES = 128 << 20  # a larger batch is no faster, since its activations leave the cache


class FrozenTail:
    """Runs the tail in float32 for lossless features, and in `dtype` for features that a codec has already rounded.

    Args:
        graph: The unoptimized tail, on the CPU in float32.
        example: A batch of at least two samples of features, on which the optimized graphs are validated.
        device: The device to run on.
        dtype: The reduced precision. float32 is used instead if the tail is not accurate in it.
        optimize: Returns the optimized equivalent of `graph`, on `device` in the given dtype.
        int8: Whether dynamic batches run in int8 if the error is tolerable. None requires that `dtype` is float32,
            and that the error is small.
        defenses: Coarsen the result of `predict`, and the gradients that a `Route` returns.

    Attributes:
        exact_executor: The float32 executor.
        fast_executor: The reduced-precision executor, or `exact_executor`.
        int8_executor: The executor of int8 predictions, or None.
        graph_bytes: An upper bound on the memory of one sample's autograd graph.
        efficient_batch_size: The size above which a dynamic batch only adds latency.

    Raises:
        InputError: Optimization changes the logits, a sample's logits depend on its batch, or there is no gradient.
    """

    def __init__(
        self,
        graph: fx.GraphModule,
        example: torch.Tensor,
        device: torch.device,
        dtype: torch.dtype,
        optimize: Callable[[torch.dtype], nn.Module],
        int8: bool | None = False,
        defenses: Sequence[OutputDefense] = (),
    ) -> None:
        self.defenses = defenses
        if device.type == "cuda":
            torch.backends.cudnn.allow_tf32 = False  # TF32 keeps 10 bits, too few for gradient verification
        expected = graph(example.clone())
        self.exact_executor = Executor(optimize(torch.float32), device, torch.float32)
        if not is_close(_predict_example(self.exact_executor, example), expected, _FLOAT32_TOLERANCE):
            raise InputError("The tail's logits change when its batch norms are folded. Serve it at another split.")
        if not is_close(graph(example[:1].clone()), expected[:1]):
            raise InputError(
                "The tail's logits for one image depend on the rest of its batch, so clients would affect each "
                "other.\nServe a model whose normalization layers use running statistics."
            )
        self.fast_executor = self.exact_executor
        if dtype != torch.float32:
            executor = Executor(optimize(dtype), device, dtype)
            if _is_accurate(executor, example, expected):
                self.fast_executor = executor
            else:
                log.info("This tail is not accurate in %s, so it runs in float32.", dtype)
        self.int8_executor = None
        if int8 or (int8 is None and dtype == torch.float32):
            self.int8_executor = _build_int8_executor(optimize, device, example, expected, is_requested=bool(int8))
        self.graph_bytes = _measure_graph_bytes(self.exact_executor, example[:1])
        self.efficient_batch_size = MAX_BATCH_SIZE
        if device.type == "cpu":
            self.efficient_batch_size = max(_CPU_BATCH_GRAPH_BYTES // self.graph_bytes, 1)

    def predict(self, features: Floats | QuantizedBatch, *, exact: bool, allow_int8: bool = False) -> Floats:
        """Return the logits of `features`, computed in float32 if `exact` is set."""
        executor = self._select_executor(exact)
        if self.int8_executor and allow_int8 and not exact:
            executor = self.int8_executor
        return apply_output_defenses(self.defenses, "logits", executor.predict(features))

    def forward_with_graph(self, features: Floats | QuantizedBatch, *, exact: bool) -> ForwardPass:
        """Compute the logits as `predict` does but with no defense, and keep the autograd graph."""
        return self._select_executor(exact).forward_with_graph(features)

    def _select_executor(self, exact: bool) -> Executor:
        return self.exact_executor if exact else self.fast_executor


def _predict_example(executor: Executor, example: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(executor.predict(example.numpy()))


def _is_accurate(executor: Executor, example: torch.Tensor, expected: torch.Tensor) -> bool:
    try:
        return is_close(_predict_example(executor, example), expected, _REDUCED_PRECISION_TOLERANCE)
    except RuntimeError:  # the graph casts to float32, or an operator has no kernel in this precision
        return False


def _build_int8_executor(
    optimize: Callable[[torch.dtype], nn.Module],
    device: torch.device,
    example: torch.Tensor,
    expected: torch.Tensor,
    *,
    is_requested: bool,
) -> Executor | None:
    """Return the executor if it is faster than float32, and its logits are close to `expected`."""
    log_level = logging.WARNING if is_requested else logging.DEBUG
    try:
        executor = Executor(optimize(torch.int8), device, torch.float32) if has_onednn_kernels(device) else None
        if executor is None or not has_int8_layers(executor.network):
            log.log(log_level, "Predictions do not run in int8, which needs an x86 CPU and large layers.")
            return None
        # An offset of all logits changes no prediction, but would hide the error.
        error = _center_logits(_predict_example(executor, example) - expected).norm() / _center_logits(expected).norm()
    except RuntimeError as failure:  # oneDNN has no kernel for a layer
        log.log(log_level, "Predictions do not run in int8: %s.", summarize_error(failure))
        return None
    if error <= (_REDUCED_PRECISION_TOLERANCE if is_requested else _AUTOMATIC_INT8_TOLERANCE):
        log.info("Predictions run in int8, which changes the logits by %.1f%%.", 100 * error)
        return executor
    log.log(log_level, "Predictions do not run in int8, which would change the logits by %.1f%%.", 100 * error)
    return None


def _center_logits(logits: torch.Tensor) -> torch.Tensor:
    return logits - logits.mean(1, keepdim=True)


def _measure_graph_bytes(executor: Executor, sample: torch.Tensor) -> int:
    """Return an upper bound on the memory that the autograd graph of one sample retains.

    Raises:
        InputError: The backward pass through that graph fails.
    """
    sizes_by_address = {}

    def record_size(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.requires_grad:
            sizes_by_address[tensor.data_ptr()] = tensor.nbytes
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
        logits = executor.run_network(executor.to_input(sample.clone()).requires_grad_())
    try:
        logits.sum().backward()
    except RuntimeError as error:
        raise InputError(
            f"The tail has no gradient: {summarize_error(error)}.\nServe a differentiable model."
        ) from error
    return 2 * sample.nbytes + sum(sizes_by_address.values())
