"""Traces and profiles a model, with torch.fx or else with torch.export."""

import contextlib
import copy
import io
import logging
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

from salt_common.errors import InputError, summarize_error
from salt_server.models.model import Model
from salt_server.models.wrapper import NetworkWrapper, unwrap_network
from salt_server.partitioning.export_capture import capture_by_export
from salt_server.partitioning.profiling import profile_graph
from salt_server.partitioning.split_points import MAX_DEFAULT_HEAD_MAC_FRACTION, find_split_points, mark_feature_vectors
from salt_server.partitioning.symbolic_capture import capture_symbolically
from salt_server.partitioning.traced_model import EXAMPLE_BATCH_SIZE, TracedModel, is_close
from salt_server.partitioning.tracing_lock import pause_other_threads

log = logging.getLogger(__name__)


def trace_model(model: Model) -> TracedModel:
    """Trace and profile a copy of `model.network`, which shares its parameters.

    A network with one logit gets a logit of 0 before it, so that the softmax of the two equals its sigmoid.

    Raises:
        InputError: The network fails on its input size, is not a classifier, or cannot be traced or split.
    """
    inputs = model.create_calibration_batch(EXAMPLE_BATCH_SIZE)
    logits = _compute_logits(model, inputs)
    network = model.network
    is_binary = logits.numel() == len(inputs)
    if is_binary:
        network = NetworkWrapper(network, lambda wrapped, images: _prepend_zero_logit(wrapped(images)))
        logits = _prepend_zero_logit(logits)
    traced = _trace_with_either_tracer(partial(_trace_network, model.name, network, inputs, logits), model.name)
    if is_binary and _ends_with_sigmoid(traced):
        raise InputError(f"{model.name} returns a probability. Remove its last sigmoid, so that it returns the logit.")
    return replace(traced, has_one_logit=is_binary)


def _trace_with_either_tracer(trace: Callable[..., TracedModel], name: str) -> TracedModel:
    try:
        traced = trace(use_export=False)
    except Exception as symbolic_error:  # tracing runs the vendor's code on proxies, which raises any exception type
        log.debug("torch.fx failed (%s). Using torch.export.", summarize_error(symbolic_error))
        try:
            return trace(use_export=True)
        except InputError:
            raise
        except Exception as error:
            if isinstance(symbolic_error, InputError):
                raise symbolic_error from error
            raise InputError(
                f"{name} cannot be split, as torch.export cannot trace it: {summarize_error(error)}.\n"
                "Remove branches and loops that depend on the input's values or batch size from its forward()."
            ) from error
    # In a graph of torch.fx, a size that is read early and used late hides every split point between the two.
    reads_sizes = any(node.target in (getattr, "size") for node in traced.graph_module.graph.nodes)
    if reads_sizes and not _has_early_split(traced):
        with contextlib.suppress(Exception):
            exported = trace(use_export=True)
            if _has_early_split(exported):
                return exported
    return traced


def _has_early_split(traced: TracedModel) -> bool:
    return find_split_points(traced)[0].head_macs <= MAX_DEFAULT_HEAD_MAC_FRACTION * traced.total_macs


def _compute_logits(model: Model, inputs: torch.Tensor) -> torch.Tensor:
    try:
        logits = model.network(inputs.clone())
    except Exception as error:
        raise InputError(
            f"{model.name} fails on input of size {model.preprocessing.input_size}: {summarize_error(error)}.\n"
            "Set its input size with --preprocessing."
        ) from error
    if not isinstance(logits, torch.Tensor) or logits.ndim > 2 or logits.shape[:1] != inputs.shape[:1]:
        raise InputError(
            f"{model.name} does not return one row of logits for each image. Serve a classifier, or a pooled encoder."
        )
    return logits


def _prepend_zero_logit(logits: torch.Tensor) -> torch.Tensor:
    return F.pad(logits.reshape(-1, 1), (1, 0))


def _ends_with_sigmoid(traced: TracedModel) -> bool:
    return any(
        isinstance(traced.graph_module.get_submodule(str(node.target)), nn.Sigmoid)
        if node.op == "call_module"
        else "sigmoid" in node.name
        for node, profile in traced.profiles.items()
        if profile.macs == traced.total_macs
    )


def _trace_network(
    name: str, network: nn.Module, inputs: torch.Tensor, logits: torch.Tensor, *, use_export: bool
) -> TracedModel:
    """Raise InputError if the graph does not compute `logits` or has no split point, and anything if tracing fails."""
    shared_parameters = {id(parameter): parameter for parameter in network.parameters()}
    root = _SingleInputWrapper(copy.deepcopy(network, shared_parameters)).eval()
    _separate_batch_norms(root)
    # torch.export prints its partial graph when it fails.
    with pause_other_threads(), contextlib.redirect_stderr(io.StringIO() if use_export else sys.stderr):
        graph_module, outputs = capture_by_export(root, inputs.clone()) if use_export else capture_symbolically(root)
    with pause_other_threads():
        profiles, graph_logits = profile_graph(graph_module, inputs, has_format_1_default=not use_export)
    if not is_close(graph_logits, logits):
        raise InputError(
            f"The logits of {name} change when it is traced.\nMake its forward() deterministic, with no state or hooks."
        )
    prefix = f"model.{unwrap_network(network)[1]}"
    module_outputs = {path.removeprefix(prefix): nodes for path, nodes in outputs.items() if path.startswith(prefix)}
    traced = TracedModel(name, graph_module, inputs, logits, module_outputs, profiles)
    mark_feature_vectors(traced)
    find_split_points(traced)
    return traced


class _SingleInputWrapper(nn.Module):
    """Keeps a model's optional arguments at their defaults. Tracing would otherwise turn them into graph inputs."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x)


def _separate_batch_norms(root: nn.Module) -> None:
    """Replace timm's fused batch norm and activation by two modules, so that the batch norm can be folded."""
    for parent in list(root.modules()):
        for name, child in parent.named_children():
            if type(child).__name__ == "BatchNormAct2d" and isinstance(child, nn.BatchNorm2d):
                norm = nn.BatchNorm2d(child.num_features, child.eps, affine=child.affine).eval().requires_grad_(False)
                norm.load_state_dict(child.state_dict(), strict=False)
                setattr(parent, name, nn.Sequential(norm, child.get_submodule("act")))
