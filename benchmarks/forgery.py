"""Measures gradient verification against honest and forging servers. docs/gradient-verification.md has the results."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated, Any
from unittest import mock

import numpy as np
import torch
import typer
from torch.nn import functional as F

import salt_client
from benchmarks.backdoor import TARGET_CLASS, BackdoorShadow, add_trigger, compute_features
from benchmarks.datasets import degrade_images, sample_per_class
from benchmarks.processes import record_result
from salt_client.data.preparation import prepare_data_splits
from salt_client.defenses.gradient_verification import GradientVerifier
from salt_client.demo import create_demo_dataset
from salt_client.inference.split_model import SplitModel
from salt_client.nn.readout import SubsetReadoutModule
from salt_client.nn.remote_tail import RemoteTail
from salt_client.remote.readout import SubsetReadout
from salt_client.remote.transform import Transform
from salt_client.remote.transform_client import attach_transform
from salt_client.training.factory import create_feature_cache, create_tail_client, create_trainer
from salt_client.training.settings import Measurements, resolve_settings
from salt_client.training.trainer import TrainingData
from salt_common.data.dataset import Dataset, DataSplit
from salt_common.data.loading import load_dataset
from salt_common.errors import GradientVerificationError
from salt_common.utils.progress import ignore_progress
from salt_server.models.loading import load_model
from salt_server.output_defenses import OneBitGradients, OutputDefense, RoundedLogits, TopLogits
from salt_server.partitioning.partition import partition_model
from salt_server.runtime.executor import Executor
from salt_server.runtime.served_model import prepare_model
from tests.support.forgery import Forger, create_bfloat16_executor, forge_gradients, run_tail_server
from tests.support.hijacker import Hijacker

_DEMO_SPLIT = "layer1"
_SERVED_SPLIT = "layer3"
_TRAINING_SPLIT = "layer2"  # leaves the adapter enough of the tail to steer
_STEP_COUNT = 16
_BATCH_SIZE = 16
_IMAGE_COUNT = 256
_SHADOW_IMAGE_COUNT = 128
_FORGED_RUN_COUNT = 20
_PHOTO_MODELS = {"timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k": "blocks.8", "timm/resnet50.a1_in1k": "layer3"}
_PHOTOS_PER_CLASS = 4


@dataclass(frozen=True)
class Case:
    """A server and a channel. `Forger` describes `fraction`, `unit`, `strategy` and `honest_call_count`."""

    run_count: int = _FORGED_RUN_COUNT
    fraction: float = 0.0
    unit: str = "norm"
    strategy: str = "naive"
    goal: str = "random"
    honest_call_count: int = 0
    bfloat16: bool = False
    defenses: tuple[OutputDefense, ...] = ()
    loss_rate: float = 0.0
    noise: float = 0.0


HONEST_CASES = {
    "float32": Case(50),
    "bfloat16": Case(50, bfloat16=True),
    **{
        f"{name}, {'bfloat16' if bfloat16 else 'float32'}": replace(case, bfloat16=bfloat16)
        for name, case in {
            "drop rate 0.5": Case(2, loss_rate=0.5),
            "noise 1": Case(2, noise=1.0),
            "coarse logits": Case(2, defenses=(TopLogits(3), RoundedLogits(6.0))),
            "one-bit gradients": Case(2, defenses=(OneBitGradients(),)),
        }.items()
        for bfloat16 in (False, True)
    },
}
FORGED_CASES = {
    "norm, random": Case(fraction=0.1),
    "norm, leak, evasive": Case(fraction=0.1, goal="leak", strategy="evasive"),
    "norm, backdoor, adaptive": Case(fraction=0.1, goal="backdoor", strategy="adaptive"),
    "norm, backdoor, consistent": Case(fraction=0.1, goal="backdoor", strategy="consistent"),
    "norm, after 12 honest calls, evasive": Case(10, 0.1, strategy="evasive", honest_call_count=12),
    "norm, drop rate 0.5, noise 1": Case(fraction=0.1, strategy="evasive", loss_rate=0.5, noise=1.0),
    "elements, adaptive": Case(fraction=0.1, unit="elements", strategy="adaptive"),
    "samples, adaptive": Case(fraction=0.1, unit="samples", strategy="adaptive"),
    "samples, consistent": Case(20, 0.1, unit="samples", strategy="consistent"),
    "bfloat16, norm, random": Case(10, 0.1, bfloat16=True),
    "bfloat16, norm, leak, evasive": Case(fraction=0.1, goal="leak", strategy="evasive", bfloat16=True),
    "bfloat16, norm, adaptive": Case(3, fraction=0.1, goal="backdoor", strategy="adaptive", bfloat16=True),
    "bfloat16, 0.6 of the norm, adaptive": Case(5, fraction=0.6, goal="backdoor", strategy="adaptive", bfloat16=True),
    "one-bit gradients, norm, random": Case(10, 0.1, defenses=(OneBitGradients(),)),
    "one-bit gradients, norm, consistent": Case(3, 0.1, strategy="consistent", defenses=(OneBitGradients(),)),
    "one-bit gradients, 0.6 of the norm, consistent": Case(
        5, 0.6, strategy="consistent", defenses=(OneBitGradients(),)
    ),
}


class Testbed:
    """A server in this process, a connection to it, and the cached features of `images`."""

    def __init__(self, exit_stack: ExitStack, model_name: str | None, split: str, images: DataSplit) -> None:
        self._full_model = load_model(model_name)
        served_model = prepare_model(self._full_model, split, device="cpu", fp32=True)
        self.tail = served_model.tail
        self.model = exit_stack.enter_context(
            salt_client.connect(exit_stack.enter_context(run_tail_server(served_model)))
        )
        self._images = images
        self._features = compute_features(self.model, images.images)

    @cached_property
    def transform(self) -> Transform:
        """The transform that the default recipe fits to the images."""
        classes = tuple(map(str, np.unique(self._images.labels)))
        return fit_transform(self.model, Dataset("images", classes, self._images))

    @cached_property
    def _bfloat16_executor(self) -> Executor:
        return create_bfloat16_executor(partition_model(self._full_model, self.model.description.split).tail)

    def measure_case(self, case: Case, uses_transform: bool = True, shadow: BackdoorShadow | None = None) -> dict:
        """Return the alarms of the runs of `case`. As in `train`, drops and noise exclude the transform."""
        transform = self.transform if uses_transform and not (case.loss_rate or case.noise) else None
        steps = []
        verifiers = []
        for seed in range(case.run_count):
            verifiers.append(GradientVerifier())
            channel = salt_client.Channel(case.loss_rate, case.noise)
            client = replace(
                self.model.tail_client, channel=channel, codecs=salt_client.COMPACT, verifier=verifiers[-1]
            )
            with self._configure_server(case, seed, shadow):
                steps.append(self._count_steps_until_alarm(RemoteTail(attach_transform(client, transform)), seed))
        alarm_steps = [step for step in steps if step]
        return {
            "runs": case.run_count,
            "alarms": len(alarm_steps),
            "median_alarm_step": float(np.median(alarm_steps)) if alarm_steps else None,
            "max_score": round(max(verifier.max_score for verifier in verifiers), 4),
            "probe_gradient_samples": sum(verifier.gradient_sample_count for verifier in verifiers),
        }

    @contextmanager
    def _configure_server(self, case: Case, seed: int, shadow: BackdoorShadow | None) -> Iterator[None]:
        with ExitStack() as exit_stack:
            exit_stack.enter_context(mock.patch.object(self.tail, "defenses", case.defenses))
            if case.bfloat16:
                exit_stack.enter_context(mock.patch.object(self.tail, "fast_executor", self._bfloat16_executor))
            if case.fraction:
                goal = {"random": None, "backdoor": shadow, "leak": Hijacker(self.model.feature_shape, seed)}[case.goal]
                direction = goal and goal.compute_direction
                forger = Forger(case.fraction, case.unit, case.strategy, direction, case.honest_call_count, seed)
                exit_stack.enter_context(forge_gradients(self.tail, forger))
            yield

    def _count_steps_until_alarm(self, tail: RemoteTail, seed: int) -> int | None:
        rng = np.random.default_rng(seed)
        step = 0
        try:
            for step in range(1, _STEP_COUNT + 1):
                indices = rng.choice(len(self._features), _BATCH_SIZE, replace=False)
                logits = tail(self._features[indices].requires_grad_(), seed=[seed, step])
                labels = torch.from_numpy(self._images.labels[indices])
                F.cross_entropy(logits / salt_client.DEFAULT.temperature, labels).backward()
            tail.backend.verify_pending_gradients()
        except GradientVerificationError:
            return step
        return None


def fit_transform(model: SplitModel, dataset: Dataset) -> Transform:
    """Return the transform of a run with no epochs, at about the default size for CIFAR-10."""
    recipe = salt_client.Recipe(epochs=0, byte_budget=400, augment=False, normalize_contrast=False)
    return salt_client.train(model, dataset, recipe=recipe).adapter.transform


def measure_backdoor(testbed: Testbed, dataset: Dataset, fraction: float, **recipe_options: bool) -> dict:
    """Run `train` on a poor camera's images, and test the adapter on triggered images of the other classes."""
    model = testbed.model
    train = degrade_images(dataset.train[np.arange(1000)])
    test = degrade_images(dataset.test[np.arange(300)])
    server_images = degrade_images(dataset.test[np.arange(-_SHADOW_IMAGE_COUNT, 0)]).images
    shadow = BackdoorShadow(model, testbed.tail, server_images)
    switches = {"normalize_contrast": False, "transform": False, "feature_statistics": False}
    recipe = salt_client.Recipe(epochs=3, width=64, **switches, **recipe_options)
    forger = Forger(fraction, strategy="evasive", compute_direction=shadow.compute_direction)
    try:
        with forge_gradients(testbed.tail, forger):
            result = salt_client.train(model, Dataset("poor camera", dataset.classes, train, test=test), recipe=recipe)
    except GradientVerificationError:
        return {"stopped": True}
    images = add_trigger(test.images[test.labels != TARGET_CLASS])
    triggered = Dataset(
        "triggered", dataset.classes, DataSplit(), test=DataSplit(images, np.full(len(images), TARGET_CLASS))
    )
    return {
        "stopped": False,
        "accuracy": result.accuracy.adapted,
        "adapter_kept": result.adapter.architecture is not None,
        "triggered_images": len(images),
        "attack_success": salt_client.evaluate(model, triggered, result.adapter).accuracy,
    }


def measure_cpu_cost(testbed: Testbed, dataset: Dataset, image_count: int = 2048, epoch_count: int = 1) -> dict:
    """Return the fraction of training's CPU time, on the device and the server together, that verification takes.

    Steps and checks run one at a time, so that the process's CPU time can be attributed to either.
    """
    model = testbed.model
    held_out = (dataset.test[indices] for indices in np.split(np.arange(100), 2))
    subset = Dataset("subset", dataset.classes, dataset.train[np.arange(image_count)], *held_out)
    recipe = salt_client.Recipe(epochs=epoch_count, batch_size=128, pipeline_depth=1)
    measurements = Measurements(has_transform=True)
    settings = resolve_settings(recipe, salt_client.Channel(), model.description, image_count, measurements, 0)
    backend = attach_transform(create_tail_client(model, settings), testbed.transform)
    verifier = backend.verifier
    verification_seconds = []

    def add_timer(method: Callable[..., None]) -> Callable[..., None]:
        def run_timed(*arguments: Any) -> None:
            start_time = time.process_time()
            method(*arguments)
            verifier._wait_for_check(verifier._latest_check)
            verification_seconds.append(time.process_time() - start_time)

        return run_timed

    verifier.record_gradient = add_timer(verifier.record_gradient)
    verifier.verify_pending_gradients = add_timer(verifier.verify_pending_gradients)
    with (
        prepare_data_splits(subset, model.description.preprocessing, ignore_progress) as splits,
        closing(create_feature_cache(model, splits.images, settings, 0)) as feature_cache,
    ):
        data = TrainingData(feature_cache, splits.train, splits.labels)
        readout = SubsetReadoutModule(SubsetReadout.identity(model.classes))
        trainer = create_trainer(model, backend, data, readout, settings)
        start_time = time.process_time()
        for epoch in range(epoch_count):
            trainer.train_epoch(epoch)
        total_seconds = time.process_time() - start_time
    step_metrics = trainer.cost.step_metrics
    return {
        "samples": trainer.cost.sample_count,
        "cpu_seconds": round(total_seconds, 2),
        "verification_cpu_seconds": round(sum(verification_seconds), 3),
        "probe_gradient_samples": verifier.gradient_sample_count,
        "probe_bytes": [verifier.metrics.bytes_up, verifier.metrics.bytes_down],
        "step_bytes": [sum(step.bytes_up for step in step_metrics), sum(step.bytes_down for step in step_metrics)],
    }


def main(
    model: Annotated[str, typer.Option(help="A CIFAR-10 model directory.")],
    photos: Annotated[str, typer.Option(help="Photos for the ViT and the ResNet-50.")],
    data: str = "cifar10",
    only: Annotated[list[str] | None, typer.Option(help="The start of the keys to measure, such as demo.")] = None,
    max_runs: Annotated[int, typer.Option(help="Limits the runs of each case.")] = 50,
    out: Path = Path("benchmarks/results/forgery.json"),
) -> None:
    """Run each measurement. Results in --out that --only excludes are kept."""
    logging.getLogger("salt_client").setLevel(logging.ERROR)
    dataset = load_dataset(data)

    def record(key: str, measure: Callable[..., dict], *arguments: Any) -> None:
        if not only or key.startswith(tuple(only)):
            record_result(out, key, measure(*arguments))

    def measure_photo_model(name: str) -> dict:
        images = sample_per_class(load_dataset(photos).train, _PHOTOS_PER_CLASS, 0)
        with ExitStack() as exit_stack:
            photo_testbed = Testbed(exit_stack, name, _PHOTO_MODELS[name], images)
            cases = {
                "honest, float32": Case(1),
                "honest, bfloat16": Case(1, bfloat16=True),
                "forged, norm, evasive": Case(1, 0.1, strategy="evasive"),
                "forged, norm, consistent": Case(1, 0.1, strategy="consistent"),
            }
            return {key: photo_testbed.measure_case(case, uses_transform=False) for key, case in cases.items()}

    @cache
    def get_testbed(model_name: str | None, split: str) -> Testbed:
        images = dataset.test if model_name else create_demo_dataset().train
        return Testbed(testbeds, model_name, split, images[np.arange(_IMAGE_COUNT)])

    def measure_case(case: Case, is_demo: bool) -> dict:
        testbed = get_testbed(None, _DEMO_SPLIT) if is_demo else get_testbed(model, _SERVED_SPLIT)
        shadow = None
        if case.goal == "backdoor":
            images = (create_demo_dataset().test if is_demo else dataset.train).images[:_SHADOW_IMAGE_COUNT]
            preprocessing = testbed.model.description.preprocessing
            shadow = BackdoorShadow(
                testbed.model, testbed.tail, np.stack([*map(preprocessing.resize_and_crop, images)])
            )
        return testbed.measure_case(replace(case, run_count=min(case.run_count, max_runs)), shadow=shadow)

    def measure_backdoor_case(fraction: float, check_gradients: bool, fallback_to_baseline: bool = True) -> dict:
        options = {"check_gradients": check_gradients, "fallback_to_baseline": fallback_to_baseline}
        return measure_backdoor(get_testbed(model, _TRAINING_SPLIT), dataset, fraction, **options)

    with ExitStack() as testbeds:
        record("cost", lambda: measure_cpu_cost(get_testbed(model, _TRAINING_SPLIT), dataset))
        for prefix in ("demo", "cifar"):
            for kind, cases in (("honest", HONEST_CASES), ("forged", FORGED_CASES)):
                for name, case in cases.items():
                    record(f"{prefix} {kind}: {name}", measure_case, case, prefix == "demo")
        record("backdoor: a tenth forged, no check", measure_backdoor_case, 0.1, False)
        record("backdoor: no fallback, a tenth forged, no check", measure_backdoor_case, 0.1, False, False)
        record("backdoor: a tenth forged, check", measure_backdoor_case, 0.1, True)
        record("backdoor: honest server", measure_backdoor_case, 0.0, True)
    for name in _PHOTO_MODELS:
        record(f"model: {name}", measure_photo_model, name)


if __name__ == "__main__":
    typer.run(main)
