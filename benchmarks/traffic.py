"""Records the features and gradients that a training run transmits, and attacks them."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
from sklearn.preprocessing import normalize

from salt_client.artifacts.adapter import SavedAdapter
from salt_client.auditing.attacks.label_inference import score_minimum, score_nearest_neighbors
from salt_client.auditing.observations import create_denoiser
from salt_client.auditing.reconstruction import ReconstructionTask
from salt_client.auditing.runner import NOISY_STEP_COUNT
from salt_client.evaluation.evaluator import Evaluator
from salt_client.nn.image_similarity import resize_for_reconstruction
from salt_client.training.trainer import Trainer
from salt_client.transport.grpc import GrpcTransport
from salt_common.nn.devices import select_device
from salt_common.protocol import tensors

_SAMPLING_INTERVAL = 6  # only every sixth image is recorded, to bound the memory
_TARGET_COUNT = 1000


class Traffic:
    """An attacker that knows which transmissions are of the same image, and which went through the adapter.

    The gradient verifier's probes are derived from recorded transmissions, and the surrogate's probes are pure noise.
    Neither is recorded.
    """

    def __init__(self) -> None:
        # For each image index, the distinct unadapted and adapted transmissions, by hash.
        self._transmissions: dict[int, tuple[dict, dict]] = defaultdict(lambda: ({}, {}))
        self._gradients: dict[int, tuple[np.ndarray, int]] = {}  # each image's last logit gradient, and its label
        self._local = threading.local()

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record the transmissions of the training run in this context."""
        pack = tensors.pack
        compute_readout_inputs = Evaluator.compute_readout_inputs
        compute_gradients = Trainer._compute_gradients
        backward = GrpcTransport.backward

        def pack_and_record(array, *arguments, **options):
            """Record the first tensor that this thread packs after it has loaded a batch, which is the features."""
            message = pack(array, *arguments, **options)
            batch = vars(self._local).pop("batch", None)
            if batch:
                indices, is_adapted = batch
                self._record_batch(indices, is_adapted, tensors.unpack(message, array.shape[1:], len(array)))
            return message

        def compute_tagged_inputs(evaluator: Evaluator, indices, stage=None):
            is_adapted = evaluator.adapt is not np.asarray

            def compute_tagged_features(batch_indices):
                self._local.batch = (batch_indices, is_adapted)
                return evaluator.compute_head_features(batch_indices)

            self._images = evaluator.splits.images
            return compute_readout_inputs(
                replace(evaluator, compute_head_features=compute_tagged_features), indices, stage
            )

        def compute_tagged_gradients(trainer: Trainer, step):
            self._local.batch = (step.indices, True)
            self._local.labeled_batch = (step.indices, trainer.data.labels[step.indices])
            try:
                return compute_gradients(trainer, step)
            finally:
                vars(self._local).clear()

        def backward_and_record(transport: GrpcTransport, *arguments, **options):
            """Record the first logit gradient of a step."""
            labeled_batch = vars(self._local).pop("labeled_batch", None)
            message = options.get("logits_gradient")
            if labeled_batch and message:
                indices, labels = labeled_batch
                gradients = tensors.unpack(message, message.shape[1:], len(indices))
                self._gradients.update(zip(indices, zip(gradients, labels, strict=True), strict=True))
            return backward(transport, *arguments, **options)

        with (
            mock.patch.object(tensors, "pack", pack_and_record),
            mock.patch.object(Evaluator, "compute_readout_inputs", compute_tagged_inputs),
            mock.patch.object(GrpcTransport, "backward", backward_and_record),
            mock.patch.object(Trainer, "_compute_gradients", compute_tagged_gradients),
        ):
            yield

    def infer_labels(self) -> dict:
        """Return the accuracy of two attacks on the recorded logit gradients, for a model with the user's classes."""
        gradients, labels = map(np.array, zip(*self._gradients.values(), strict=True))
        return {
            "minimum": score_minimum(gradients, labels).accuracy,
            "nearest_neighbor": score_nearest_neighbors(normalize(gradients), labels).accuracy,
        }

    def attack(self, adapter: SavedAdapter) -> dict:
        """Train one decoder on each image's mean unadapted and mean adapted transmission, and return its scores."""
        indices = np.random.default_rng(0).permutation(sorted(self._transmissions))
        groups = [self._transmissions[index] for index in indices]
        zeros = np.zeros_like(next(features for group in groups[0] for features in group.values()))

        denoise = create_denoiser(adapter.transform if adapter.transmission_stats.has_bottleneck else None)

        def observe(positions: np.ndarray) -> np.ndarray:
            means = (
                [np.mean([*group.values()] or [zeros], 0, np.float32) for group in groups[position]]
                for position in positions
            )
            batches = [np.stack(batch) for batch in zip(*means, strict=True)]
            return np.concatenate([denoise(batch) for batch in batches], axis=1)

        images = resize_for_reconstruction(self._images[indices])
        target_positions, auxiliary_positions = np.split(np.arange(len(indices)), [_TARGET_COUNT])
        task = ReconstructionTask(images, auxiliary_positions, target_positions, NOISY_STEP_COUNT, select_device())
        metrics = task.invert(observe)
        max_count = max(len(unadapted) + len(adapted) for unadapted, adapted in groups)
        return {"ssim": metrics.ssim, "psnr": metrics.psnr, "most_sends": max_count}

    def _record_batch(self, indices: np.ndarray, is_adapted: bool, batch: np.ndarray) -> None:
        for index, features in zip(indices, batch, strict=True):
            if index % _SAMPLING_INTERVAL == 0:
                self._transmissions[index][is_adapted][hash(features.tobytes())] = features.astype(np.float16)
