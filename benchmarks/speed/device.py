"""One measurement from the client's namespace. Takes a `Job` as JSON, and prints its figures as JSON."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch

import salt_client
from benchmarks.network import read_link_byte_counts
from benchmarks.speed import contenders, peers
from benchmarks.speed.job import Job
from salt_client.data.preparation import DataSplits, prepare_data_splits
from salt_client.evaluation.predictions import Predictions
from salt_client.nn.readout import LinearReadoutModule, ReadoutModule, SubsetReadoutModule
from salt_client.nn.remote_tail import RemoteTail, as_batch_function
from salt_client.remote.backend import TailBackend
from salt_client.remote.readout import SubsetReadout
from salt_client.training.factory import (
    create_adapter,
    create_feature_cache,
    create_tail_client,
    create_teacher_client,
    create_trainer,
)
from salt_client.training.settings import Measurements, resolve_settings
from salt_client.training.trainer import Trainer, TrainingData
from salt_common.data.class_names import match_names
from salt_common.data.dataset import map_in_batches
from salt_common.data.loading import load_dataset
from salt_common.nn.onnx_export import export_onnx
from salt_common.onnx.session import OnnxGraph
from salt_common.utils.progress import ignore_progress
from salt_common.utils.typing import Indices

_PREDICTION_COUNT = 200
_TEST_BATCH_SIZE = 128
_SEED = 0


@dataclass(frozen=True)
class Benchmark:
    """The measurements of one job. `tail` is the contender's, or None for SALT's server."""

    job: Job
    tail: peers.Tail | None
    model: salt_client.SplitModel
    splits: DataSplits

    def measure_throughput(self) -> dict:
        """Return the speed and the traffic of training, including the teacher pass."""
        recipe = contenders.RECIPES.get(self.job.contender, contenders.LOCK_STEP)
        with self._open_trainer(replace(recipe, epochs=1), image_count=1) as trainer:
            trainer.train_epoch(0)  # warms up kernels and sockets
        recipe = replace(recipe, epochs=self.job.epochs or recipe.epochs)
        with self._open_trainer(recipe, self.job.images) as trainer:
            initial_bytes = sum(read_link_byte_counts())
            backend = trainer.backend
            trainer.compute_teacher_logits(backend if self.tail else create_teacher_client(backend))
            for epoch in range(trainer.settings.epochs):
                trainer.train_epoch(epoch)
            cost = trainer.cost
            return {
                "samples": cost.sample_count,
                "samples_per_second": cost.sample_count / cost.seconds,
                "bytes_per_sample": (sum(read_link_byte_counts()) - initial_bytes) / cost.sample_count,
            }

    def measure_prediction(self) -> dict:
        """Time single images from pixels to logits, with the same ONNX head and adapter for every contender."""
        model = self.model
        preprocessing = model.description.preprocessing
        adapter = create_adapter(model, salt_client.DEFAULT, _SEED)
        adapt = OnnxGraph(export_onnx(adapter, torch.zeros(2, *model.feature_shape)))
        tail = as_batch_function(self.tail, torch.device("cpu")) if self.tail else model.tail_client.compute_logits
        seconds = []
        initial_bytes = read_link_byte_counts()[0]
        for pixels in self.splits.images[self.splits.test[:_PREDICTION_COUNT]]:
            start_time = time.perf_counter()
            tail(adapt(model.head_function(preprocessing.normalize(pixels[None]))))
            seconds.append(time.perf_counter() - start_time)
        return {
            "milliseconds": 1e3 * float(np.median(seconds)),
            "bytes_up": (read_link_byte_counts()[0] - initial_bytes) / len(seconds),
        }

    def measure_time_to_target(self) -> dict:
        """Train with the paper's recipe until the target accuracy. Testing runs locally, and is not timed."""
        job = self.job
        test_backend = contenders.CallableTail(peers.load_unoptimized_tail(job.model, job.split)[0], job.loss_rate)
        test_seconds = 0.0
        accuracies = []
        with self._open_trainer(salt_client.PAPER, image_count=None) as trainer:
            for epoch in range(trainer.settings.epochs):
                trainer.train_epoch(epoch)
                epoch_end_time = time.time()
                seconds = epoch_end_time - job.start_time - test_seconds
                accuracies.append(self._measure_accuracy(trainer, test_backend))
                test_seconds += time.time() - epoch_end_time
                print(f"epoch {epoch + 1}: {accuracies[-1]:.4f} after {seconds:.0f} s", file=sys.stderr, flush=True)
                if accuracies[-1] >= job.target or seconds > job.timeout_seconds:
                    break
        return {"seconds": seconds, "accuracies": accuracies, "reached": accuracies[-1] >= job.target}

    def _measure_accuracy(self, trainer: Trainer, backend: TailBackend) -> float:
        network = torch.nn.Sequential(trainer.modules.adapter.eval(), RemoteTail(backend))
        classify = as_batch_function(network, torch.device("cpu"))
        get_features = trainer.data.feature_cache.get_features
        logits = map_in_batches(lambda indices: classify(get_features(indices)), self.splits.test, _TEST_BATCH_SIZE)
        return Predictions(logits, trainer.data.labels[self.splits.test]).accuracy

    @contextmanager
    def _open_trainer(self, recipe: salt_client.Recipe, image_count: int | None) -> Iterator[Trainer]:
        """Yield a trainer of `image_count` images, at least one batch, with the settings of the whole data set."""
        model = self.model
        measurements = Measurements(is_flip_invariant=True)
        indices = np.random.default_rng(_SEED).permutation(self.splits.train)
        channel = model.tail_client.channel
        settings = resolve_settings(recipe, channel, model.description, len(indices), measurements, _SEED)
        if image_count:
            indices = indices[: max(image_count, settings.batch_size)]
        readout, labels = self._create_readout(recipe)
        with closing(create_feature_cache(model, self.splits.images, settings, _SEED)) as feature_cache:
            data = TrainingData(feature_cache, indices, labels)
            yield create_trainer(model, self._create_backend(settings), data, readout, settings)

    def _create_backend(self, recipe: salt_client.Recipe) -> TailBackend:
        if self.tail is None:  # with the scalar codec: only `train` fits a transform
            return create_tail_client(self.model, recipe)
        backend_type = contenders.RpcTail if self.job.contender == "PyTorch RPC" else contenders.CallableTail
        return backend_type(self.tail, self.job.loss_rate)

    def _create_readout(self, recipe: salt_client.Recipe) -> tuple[ReadoutModule, Indices]:
        """Return an unfitted readout of the kind that `train` would use, and labels that index its classes."""
        model_classes = self.model.classes
        labels = self.splits.labels
        class_indices = match_names(self.splits.classes, model_classes)
        if not recipe.readout:
            model_labels = np.array([index or 0 for index in class_indices])[labels]
            return SubsetReadoutModule(SubsetReadout.identity(model_classes)), model_labels
        if None in class_indices:
            return LinearReadoutModule(self.splits.classes, torch.randn(len(model_classes), len(model_classes))), labels
        return SubsetReadoutModule(SubsetReadout(self.splits.classes, np.array(class_indices))), labels


def run_job(job: Job) -> dict:
    """Connect to the job's contender, and return the result of each of its measurements by name."""
    with ExitStack() as exit_stack:
        tail = None
        if job.contender in peers.PEERS:
            tail = exit_stack.enter_context(peers.connect_to_peer(job.contender, job.peer_address))
        elif job.contender.startswith("one process"):
            tail = contenders.create_local_tail(job.model, job.split)
        channel = salt_client.Channel(job.loss_rate)
        model = exit_stack.enter_context(salt_client.connect(job.server, channel=channel, device="cpu", insecure=True))
        dataset = load_dataset(job.data, job.classes)
        splits = exit_stack.enter_context(
            prepare_data_splits(dataset, model.description.preprocessing, ignore_progress)
        )
        benchmark = Benchmark(job, tail, model, splits)
        return {name: getattr(benchmark, f"measure_{name}")() for name in job.measurements}


if __name__ == "__main__":
    print(json.dumps(run_job(Job(**json.loads(sys.argv[1])))))
