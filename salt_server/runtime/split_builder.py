"""Builds what a server needs at one split: the fingerprints, the optimized tail and the exported head."""

import hashlib
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from salt_common.limits import MAX_BATCH_SIZE, MAX_ELEMENTS
from salt_common.nn.devices import select_compute_dtype
from salt_common.protocol.model_info import ModelInfo, Revision, SplitInfo
from salt_server.limits import GRAPH_CACHE_BYTES
from salt_server.models.model import Model
from salt_server.models.revisions import RevisionBuilder
from salt_server.output_defenses import OutputDefense, derive_fingerprint
from salt_server.partitioning.head_export import export_head
from salt_server.partitioning.partition import cut_graph, extract_head
from salt_server.partitioning.split_points import SplitPoint, find_split_points, select_split_point
from salt_server.partitioning.tracing import trace_model
from salt_server.runtime.segments import SegmentChain
from salt_server.runtime.tail import FrozenTail

_CALIBRATION_BATCH_SIZE = 5


@dataclass(frozen=True, eq=False)
class ServedSplit:
    """All that `Forward` and `Backward` need at one split. It does not depend on the head's export.

    Args:
        name: The last module of the head.
        feature_shape: The shape of one sample's features.
        max_batch: The maximum batch size of a call.
        tail: The part that runs on the server.
    """

    name: str
    feature_shape: tuple[int, ...]
    max_batch: int
    tail: FrozenTail

    @property
    def dynamic_batch_size(self) -> int:
        """The maximum number of predictions that are computed together."""
        return min(self.max_batch, self.tail.efficient_batch_size)


class SplitBuilder:
    """Builds the served split of a model, and any earlier one. Its methods are slow, and thread-safe.

    Args:
        model: The classifier to serve.
        split: The name of the served split, or None for the default split point.
        device: The device of the tails.
        fp32: Whether to disable reduced precision on hardware where it is faster.
        int8: Whether predictions run in int8 even where it would not be selected.
        defenses: The output defenses of every tail.

    Attributes:
        traced: The model's graph.
        split_points: The available splits, in order of execution. The last is the served split.
        split_names: Their names.

    Raises:
        InputError: The model cannot be split there, or its class names do not match its outputs.
    """

    def __init__(
        self,
        model: Model,
        split: str | None,
        device: torch.device,
        fp32: bool,
        int8: bool = False,
        defenses: Sequence[OutputDefense] = (),
    ) -> None:
        self._defenses = defenses
        self._model = model
        self._device = device
        self._dtype = torch.float32 if fp32 else select_compute_dtype(device)
        self._int8 = int8 if int8 or fp32 else None
        self._is_split_explicit = split is not None
        self.traced = trace_model(model)
        served_point = select_split_point(self.traced, split)
        self._class_count = self.traced.example_logits.shape[1]
        self._revision_builder = RevisionBuilder(
            model, self._class_count, self.traced.compute_digest(), has_one_logit=self.traced.has_one_logit
        )
        self._tail_lock = threading.Lock()
        self._export_lock = threading.Lock()  # each export takes the memory of another torch process
        self.set_served_point(served_point)

    def set_served_point(self, served_point: SplitPoint) -> None:
        """Make `served_point` the last available split. This is not thread-safe."""
        all_points = find_split_points(self.traced)
        earlier_points = all_points[: all_points.index(served_point)]
        self.split_points = (
            *(point for point in earlier_points if math.prod(point.feature_shape) <= MAX_ELEMENTS),
            served_point,
        )
        self._points_by_name = {point.name: point for point in self.split_points}
        self.split_names = tuple(self._points_by_name)
        self._segment_chain = SegmentChain(self.traced.graph_module, self.split_points, self._device)

    def build_revisions(self, name: str) -> list[Revision]:
        """Return the revisions of the split `name`, oldest first."""
        return [
            replace(revision, fingerprint=derive_fingerprint(revision.fingerprint, self._defenses))
            for revision in self._revision_builder.build_revisions(name)
        ]

    def build_split(self, name: str) -> ServedSplit:
        """Optimize and validate the tail of the split `name`. Raise InputError if it is not equivalent to the model."""
        point = self._points_by_name[name]
        with self._tail_lock:
            partition = cut_graph(self.traced, point)
            optimize = partial(self._segment_chain.build_tail, point)
            example = partition.example_features
            # On a pooled vector, reduced precision saves little, and plain labels would differ from encrypted ones.
            is_pooled = point.feature_shape[1:] == (1, 1)
            dtype, int8 = (torch.float32, bool(self._int8)) if is_pooled else (self._dtype, self._int8)
            tail = FrozenTail(partition.tail, example, self._device, dtype, optimize, int8, self._defenses)
        max_batch = compute_max_batch(point.feature_shape, self._class_count)
        return ServedSplit(name, point.feature_shape, min(max_batch, GRAPH_CACHE_BYTES // tail.graph_bytes), tail)

    def build_head(
        self, split: ServedSplit, revisions: Sequence[Revision], *, in_subprocess: bool
    ) -> tuple[ModelInfo, bytes]:
        """Export the head of `split`.

        Args:
            split: The result of `build_split`.
            revisions: The result of `build_revisions`.
            in_subprocess: As for `export_head`.

        Returns:
            The split's metadata, and its head as an ONNX file.

        Raises:
            InputError: The head cannot be exported, or the split is outside the protocol's limits.
        """
        *earlier_revisions, revision = revisions
        with self._export_lock:
            head = extract_head(self.traced, self._points_by_name[split.name])
            inputs = self._model.create_calibration_batch(_CALIBRATION_BATCH_SIZE)
            head_onnx, feature_norm = export_head(head, revision.fingerprint, inputs, in_subprocess=in_subprocess)
        model_info = ModelInfo(
            fingerprint=revision.fingerprint,
            model=self._model.name,
            split=split.name,
            classes=revision.classes,
            preprocessing=revision.preprocessing,
            feature_shape=split.feature_shape,
            feature_norm=float(f"{feature_norm:.3g}"),  # rounded, so that replicas agree
            max_batch=split.max_batch,
            head_sha256=hashlib.sha256(head_onnx).hexdigest(),
            earlier_revisions=tuple(earlier_revisions),
            available_splits=tuple(
                SplitInfo(point.name, point.feature_shape, point.head_macs) for point in self._points_by_name.values()
            ),
            total_macs=self.traced.total_macs,
            is_split_explicit=self._is_split_explicit,
            accepts_decoders=True,
            returns_embedding=self._model.returns_embedding,
            wordnet_ids=self._model.wordnet_ids if len(self._model.wordnet_ids) == self._class_count else (),
        )
        return model_info, head_onnx


def compute_max_batch(feature_shape: Sequence[int], class_count: int) -> int:
    """Return the largest batch that the protocol allows. The size of its autograd graph may limit it further."""
    return min(MAX_BATCH_SIZE, MAX_ELEMENTS // max(math.prod(feature_shape), class_count))
