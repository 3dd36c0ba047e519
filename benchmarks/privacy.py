"""Measures the accuracy and the leakage under each defense."""

import json
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import salt_client
from benchmarks.datasets import degrade_images, write_dataset
from benchmarks.processes import build_module_command, record_result, run_json_command, run_server
from benchmarks.traffic import Traffic
from salt_client import DEFAULT, PAPER, Channel, Recipe
from salt_common.data.dataset import Dataset
from salt_common.data.loading import load_dataset

_SPLIT = "AfterBlock2"
_ONE_EPOCH = replace(DEFAULT, epochs=1, fallback_to_baseline=False)
_SUBSET_TRAINING_COUNT = 4000
_SUBSET_TEST_COUNT = 1000


def _select_attacks(*names: str) -> tuple[str, ...]:
    return tuple(f"--attack={name}" for name in names)


_LABEL_ATTACKS = ("nearest_neighbor", "clustering", "logits", "gradients", "gradient_direction")
_NOISE_AUDIT = _select_attacks("wire", "fora", "gan", "averaging", "most_transmitted", *_LABEL_ATTACKS)
_PREDICTION_AUDIT = _select_attacks("wire", "gan", *_LABEL_ATTACKS)
_SHORT_AUDIT = ("--steps=200", *_select_attacks("wire"))


@dataclass(frozen=True)
class Case:
    """One training run and its audit.

    Attributes:
        channel: The run's defenses.
        recipe: The run's recipe.
        uses_subset: Whether to use only part of the data set.
        is_degraded: Whether to simulate a poor camera, so that an adapter has accuracy to gain.
        audit_options: The options of `salt-client audit`, or None for no audit.
    """

    channel: Channel = field(default_factory=Channel)
    recipe: Recipe = _ONE_EPOCH
    uses_subset: bool = True
    is_degraded: bool = False
    audit_options: tuple[str, ...] | None = _SHORT_AUDIT


_NO_ADAPTER = replace(DEFAULT, epochs=0)
_PIXEL_ERASURE = replace(_NO_ADAPTER, erase_pixels=True)
_DEGRADED = Case(recipe=replace(_ONE_EPOCH, epochs=2), is_degraded=True, audit_options=None)

CASES = {
    "noise": Case(Channel(noise=1), DEFAULT, uses_subset=False, audit_options=_NOISE_AUDIT),
    "no noise": Case(recipe=_PIXEL_ERASURE, uses_subset=False, audit_options=_PREDICTION_AUDIT),
    "no noise, no erasure": Case(recipe=_NO_ADAPTER, uses_subset=False, audit_options=None),
    "no defense": Case(
        recipe=_NO_ADAPTER,
        audit_options=(*_SHORT_AUDIT, *_select_attacks("fora", "gan")),
    ),
    "pixel erasure": Case(recipe=_PIXEL_ERASURE),
    "adversary": Case(recipe=replace(_ONE_EPOCH, epochs=2, adversary_weight=1.0)),
    "channel pruning": Case(recipe=replace(_ONE_EPOCH, epochs=2, pruned_fraction=0.75)),
    "degraded": _DEGRADED,
    "degraded, hidden labels": replace(_DEGRADED, recipe=replace(_DEGRADED.recipe, hide_labels=True)),
    "noise, paper": Case(Channel(noise=1), replace(PAPER, epochs=3)),
    "decorrelate": Case(recipe=replace(_ONE_EPOCH, decorrelation=5.0)),
    "random relu": Case(Channel(random_relu=0.5)),
    "binarise": Case(Channel(binarise=True)),
    "label epsilon": Case(recipe=replace(_ONE_EPOCH, label_epsilon=2.0)),
}


def select_images(case: Case, dataset: Dataset) -> Dataset:
    """Return the data set of `case`."""
    if case.uses_subset:
        train = dataset.train[np.arange(_SUBSET_TRAINING_COUNT)]
        dataset = replace(dataset, train=train, test=dataset.test[np.arange(_SUBSET_TEST_COUNT)])
    if case.is_degraded:
        dataset = replace(dataset, train=degrade_images(dataset.train), test=degrade_images(dataset.test))
    return dataset


def train_case(case: Case, address: str, dataset: Dataset, adapter_directory: Path) -> dict:
    """Train and save. With noise on the whole data set, also attack the traffic that training really sent."""
    traffic = Traffic()
    with salt_client.connect(address, channel=case.channel) as model, traffic.recording():
        training_result = salt_client.train(model, dataset, recipe=case.recipe)
    training_result.save(adapter_directory, overwrite=True)
    summary = training_result.summary()
    result = {key: summary[key] for key in ("accuracy", "adapter_kept", "history", "prediction", "privacy", "training")}
    if training_result.history and case.recipe.readout:
        result["recorded_labels"] = traffic.infer_labels()
    if case.channel.noise and not case.uses_subset:
        result["recorded"] = traffic.attack(training_result.adapter)
    return result


def measure_case(case: Case, address: str, dataset: Dataset, directory: Path, with_audit: bool) -> dict:
    """Train, unless `directory` has the result of that, and then run the audit command."""
    dataset = select_images(case, dataset)
    adapter_directory = directory / "adapter"
    training_path = directory / "training.json"
    if not training_path.exists():
        directory.mkdir(parents=True, exist_ok=True)
        training_path.write_text(json.dumps(train_case(case, address, dataset, adapter_directory)))
    result = json.loads(training_path.read_text())
    if with_audit and case.audit_options is not None:
        options = ["--adapter", adapter_directory, "--data", write_dataset(dataset, directory), *case.audit_options]
        result["audit"] = run_json_command(
            build_module_command("salt_client", "audit", "--server", address, *options, "--overwrite", "--json")
        )
        del result["audit"]["report"]  # a local path
    return result


def main(
    model: Annotated[str, typer.Option(help="A CIFAR-10 model directory.")],
    data: str = "cifar10",
    only: Annotated[list[str] | None, typer.Option(help="The name of a case.")] = None,
    adapters: Annotated[Path | None, typer.Option(help="A directory that keeps the adapters, for reuse.")] = None,
    audit: bool = True,
    out: Path = Path("benchmarks/results/privacy.json"),
) -> None:
    """Run each case. Results in --out that --only excludes are kept."""
    dataset = load_dataset(data)
    command = build_module_command(
        "salt_server", "serve", "--listen", "127.0.0.1:0", "--model", model, "--split", _SPLIT
    )
    with run_server(command) as address, tempfile.TemporaryDirectory() as temporary_directory:
        for name in only or CASES:
            directory = (adapters or Path(temporary_directory)) / name
            record_result(out, name, measure_case(CASES[name], address, dataset, directory, audit))


if __name__ == "__main__":
    typer.run(main)
