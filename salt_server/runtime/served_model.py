"""Prepares a model for serving: splits it, exports the head and optimizes the tail."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from salt_common.nn.devices import select_device
from salt_common.protocol.model_info import ModelInfo
from salt_server.model_config import ModelOptions
from salt_server.models.loading import Overrides, load_model
from salt_server.models.model import Model
from salt_server.models.result_cache import load_or_compute
from salt_server.output_defenses import OutputDefense, create_output_defenses
from salt_server.partitioning.head_export import HeadExportError
from salt_server.partitioning.split_points import select_default_split_point, select_split_point
from salt_server.runtime.earlier_splits import EarlierSplits
from salt_server.runtime.split_builder import ServedSplit, SplitBuilder
from salt_server.runtime.tail import FrozenTail

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServedModel:
    """A split model, as the server uses it.

    Args:
        description: The response to `Describe`.
        head: The ONNX file that clients download.
        tail: The part that runs on the server.
        earlier_splits: The other splits at which the server answers.
    """

    description: ModelInfo
    head: bytes
    tail: FrozenTail
    earlier_splits: EarlierSplits

    @property
    def split(self) -> ServedSplit:
        """The served split."""
        info = self.description
        return ServedSplit(info.split, info.feature_shape, info.max_batch, self.tail)


def load_served_model(options: ModelOptions, *, is_serving: bool = False) -> ServedModel:
    """Run `load_model` and `prepare_model`, and then one prediction, whose kernels the first call would wait for."""
    overrides = Overrides(options.weights, options.class_names, options.preprocessing, options.weights_entry)
    model = load_model(options.model, overrides)
    defenses = create_output_defenses(options)
    served_model = prepare_model(
        model,
        options.split,
        device=options.device,
        fp32=options.fp32,
        int8=options.int8,
        defenses=defenses,
        is_serving=is_serving,
    )
    features = np.zeros((1, *served_model.description.feature_shape), np.float32)
    served_model.tail.predict(features, exact=False, allow_int8=True)
    return served_model


def prepare_model(
    model: Model,
    split: str | None = None,
    *,
    device: str | None = None,
    fp32: bool = False,
    int8: bool = False,
    defenses: Sequence[OutputDefense] = (),
    is_serving: bool = False,
) -> ServedModel:
    """Split `model`, export its head and optimize its tail. The earlier splits are prepared on first use.

    Args:
        model: The classifier to serve.
        split: The last module of the head, or None for the default split point.
        device: The torch device of the tail, or None to select one.
        fp32: Whether to disable reduced precision on hardware where it is faster.
        int8: Whether predictions run in int8 even where it would not be selected.
        defenses: The output defenses.
        is_serving: Whether this process already computes calls. The head is then exported in a subprocess.

    Raises:
        InputError: The model cannot be split or exported, or its class names do not match its outputs.
    """
    builder = SplitBuilder(model, split, select_device(device), fp32, int8, defenses)
    build = _build_with_exportable_head if split is None else _build_served_model
    return build(builder, is_serving)


def _build_served_model(builder: SplitBuilder, in_subprocess: bool) -> ServedModel:
    name = builder.split_names[-1]
    served_split = builder.build_split(name)
    revisions = builder.build_revisions(name)
    model_info, head_onnx = builder.build_head(served_split, revisions, in_subprocess=in_subprocess)
    return ServedModel(model_info, head_onnx, served_split.tail, EarlierSplits(builder))


def _build_with_exportable_head(builder: SplitBuilder, in_subprocess: bool) -> ServedModel:
    """Serve the default split, or else move it to half its multiply-adds until devices accept the head."""
    points = builder.split_points
    served_model = None

    def find_exportable_split() -> str:
        nonlocal served_model
        while True:
            point = builder.split_points[-1]
            try:
                served_model = _build_served_model(builder, in_subprocess)
                return point.name
            except HeadExportError as error:
                earlier_points = [other for other in points if other.head_macs <= point.head_macs / 2]
                if not earlier_points:
                    raise
                log.warning("Cannot serve the split %s, so an earlier one is used: %s", point.name, error)
                builder.set_served_point(select_default_split_point(builder.traced, earlier_points))

    name = load_or_compute(
        f"exportable split {builder.traced.compute_digest()} {points[-1].name}", find_exportable_split
    )
    if served_model is None:
        builder.set_served_point(select_split_point(builder.traced, name))
        served_model = _build_served_model(builder, in_subprocess)
    return served_model
