"""Ablates each automatic rule of the default recipe on two data sets, with paired seeds.

Accuracy is measured on images that are held out from the training split, so no test image affects a rule. The models
are small: the demo model for the digits, and its architecture at 16 pixels for CIFAR.
"""

import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any
from unittest import mock

import numpy as np
import typer
from scipy import stats

import salt_client
from benchmarks.datasets import degrade_images
from benchmarks.processes import record_result
from salt_client.defenses.norms import compute_feature_rms
from salt_client.training import settings
from salt_common.data.dataset import Dataset, DataSplit, select_holdout_mask
from salt_common.data.loading import load_dataset
from salt_server.app import Server
from salt_server.config import ServerConfig
from salt_server.models.loading import load_model
from salt_server.models.pretraining import PretrainingConfig, pretrain
from salt_server.runtime.served_model import prepare_model

# Early stopping and the fallback to the readout would hide or add differences that are not the rule's.
_RECIPE = replace(
    salt_client.DEFAULT,
    transform=False,
    width=32,
    loss_tolerance=1e6,
    fallback_to_baseline=False,
    check_gradients=False,
)
_POOL_SIZE = 10_000
_MAX_HOLDOUT_COUNT = 1500


@dataclass(frozen=True)
class Ablation:
    """A comparison of the default recipe with one that lacks a rule.

    Attributes:
        datasets: The two data sets.
        image_count: The number of training images.
        seed_count: The number of pairs of runs on each data set.
        recipe: The recipe's fields in the run without the rule.
        constants: The constants of `settings` in the run without the rule.
        epochs: The number of epochs of both runs, or None for the default.
        drop_rate: The channel's drop rate.
        noise_ratio: The noise's standard deviation over the features' RMS.
    """

    datasets: tuple[str, str]
    image_count: int
    seed_count: int = 4
    recipe: dict[str, Any] = field(default_factory=dict)
    constants: dict[str, float] = field(default_factory=dict)
    epochs: int | None = None
    drop_rate: float = 0.0
    noise_ratio: float = 0.0


_SMALL = ("digits", "cifar100")
_LARGE = ("cifar10", "cifar100")
ABLATIONS = {
    "11 epochs": Ablation(_SMALL, 100, recipe={"epochs": 11}),
    "batches of 128": Ablation(_SMALL, 100, recipe={"batch_size": 128}),
    "learning rate 0.01": Ablation(_SMALL, 100, recipe={"learning_rate": 0.01}),
    "no rule for heavy drops": Ablation(
        _SMALL, 300, constants={"HEAVY_DROP_RATE": math.inf}, epochs=12, drop_rate=0.75
    ),
    "no surrogate": Ablation(_SMALL, 300, constants={"HEAVY_NOISE_RATIO": math.inf}, noise_ratio=4),
    "learning rate 0.04": Ablation(_LARGE, 5000, 2, recipe={"learning_rate": 0.04}, epochs=8),
    "CutMix on large data": Ablation(_LARGE, 5000, 2, constants={"CUT_MIX_IMAGE_LIMIT": math.inf}, epochs=8),
}


class Task:
    """A served model, and the pool of images that each run samples its splits from."""

    def __init__(self, address: str, pool: Dataset) -> None:
        self._address = address
        self._pool = pool
        self._default_accuracies: dict[tuple, float] = {}

    def compare_runs(self, ablation: Ablation) -> dict:
        """Return the default's mean accuracy, and the mean change without the rule with its standard error."""
        defaults = []
        changes = []
        for seed in range(ablation.seed_count):
            key = (ablation.image_count, ablation.epochs, ablation.drop_rate, ablation.noise_ratio, seed)
            if key not in self._default_accuracies:
                self._default_accuracies[key] = self._measure_accuracy(replace(ablation, recipe={}, constants={}), seed)
            defaults.append(self._default_accuracies[key])
            changes.append(self._measure_accuracy(ablation, seed) - defaults[-1])
        return {
            "seeds": ablation.seed_count,
            "accuracy": round(float(np.mean(defaults)), 4),
            "change": round(float(np.mean(changes)), 4),
            "standard_error": round(float(stats.sem(changes)), 4),
        }

    def _measure_accuracy(self, ablation: Ablation, seed: int) -> float:
        with salt_client.connect(self._address) as model:
            feature_rms = compute_feature_rms(model.description.feature_norm, model.feature_shape)
        channel = salt_client.Channel(ablation.drop_rate, ablation.noise_ratio * feature_rms)
        recipe = replace(replace(_RECIPE, epochs=ablation.epochs), **ablation.recipe)
        dataset = self._sample_dataset(ablation.image_count, seed)
        with (
            mock.patch.dict(vars(settings), ablation.constants),
            salt_client.connect(self._address, channel=channel) as model,
        ):
            return salt_client.train(model, dataset, recipe=recipe, seed=seed).accuracy.adapted

    def _sample_dataset(self, image_count: int, seed: int) -> Dataset:
        """Return disjoint, stratified splits of the pool."""
        images = self._pool.train[np.random.default_rng(seed).permutation(len(self._pool.train))]
        ranks = np.zeros(len(images))
        for label in np.unique(images.labels):
            ranks[images.labels == label] = np.arange((images.labels == label).sum())
        validation_end = image_count + max(image_count // 9, len(self._pool.classes))
        train, validation, holdout = np.split(np.argsort(ranks, kind="stable"), [image_count, validation_end])
        return replace(
            self._pool, train=images[train], validation=images[validation], test=images[holdout[:_MAX_HOLDOUT_COUNT]]
        )


def downsample_images(split: DataSplit) -> DataSplit:
    """Average the 2 × 2 blocks of 32-pixel images."""
    return DataSplit(np.rint(split.images.reshape(-1, 16, 2, 16, 2, 3).mean((2, 4))).astype(np.uint8), split.labels)


def create_digits_pool() -> Dataset:
    """Return negatives of the training images that the demo model has not seen."""
    digits = load_dataset("digits")
    images = digits.train[select_holdout_mask(digits.train.labels, 0.5)]
    return Dataset(digits.name, digits.classes, DataSplit(255 - images.images, images.labels))


def create_cifar_pool(dataset: Dataset, class_count: int, *, degrade: bool) -> Dataset:
    """Return the first training images of the first classes, at 16 pixels."""
    dataset = dataset.select(dataset.classes[:class_count])
    images = dataset.train[np.arange(min(len(dataset.train), _POOL_SIZE))]
    return Dataset(dataset.name, dataset.classes, downsample_images(degrade_images(images) if degrade else images))


@contextmanager
def open_tasks(cifar10: Dataset, cifar100: Dataset) -> Iterator[dict[str, Task]]:
    """Pretrain the CIFAR model on CIFAR-10's last training images, which no pool contains, and serve both models."""
    images = downsample_images(cifar10.train[np.arange(len(cifar10.train))[-_POOL_SIZE:]])
    with tempfile.TemporaryDirectory() as directory:
        pretrain(Dataset("cifar10", cifar10.classes, images), Path(directory, "model"), PretrainingConfig(epochs=6))
        cifar_model = load_model(Path(directory, "model"))
    config = ServerConfig("127.0.0.1:0")
    with (
        Server(prepare_model(load_model(), "layer1"), config) as digits_server,
        Server(prepare_model(cifar_model, "layer1"), config) as cifar_server,
    ):
        yield {
            "digits": Task(str(digits_server.address), create_digits_pool()),
            "cifar10": Task(str(cifar_server.address), create_cifar_pool(cifar10, 5, degrade=True)),
            "cifar100": Task(str(cifar_server.address), create_cifar_pool(cifar100, 14, degrade=False)),
        }


def main(
    cifar10: Annotated[str, typer.Option(help="An .npz file, in place of the download.")] = "cifar10",
    cifar100: Annotated[str, typer.Option(help="The same. Only its first 14 classes are used.")] = "cifar100",
    only: Annotated[list[str] | None, typer.Option(help="The name of an ablation.")] = None,
    out: Path = Path("benchmarks/results/rules.json"),
) -> None:
    """Run each ablation. Results in --out that --only excludes are kept."""
    with open_tasks(load_dataset(cifar10), load_dataset(cifar100)) as tasks:
        for name in only or ABLATIONS:
            ablation = ABLATIONS[name]
            record_result(out, name, {dataset: tasks[dataset].compare_runs(ablation) for dataset in ablation.datasets})


if __name__ == "__main__":
    typer.run(main)
