"""Measures the default recipe's accuracy, time and memory through the command line."""

import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.datasets import degrade_images, sample_per_class, write_dataset
from benchmarks.processes import build_module_command, record_result, run_json_command, run_server, run_with_peak_memory
from salt_common.data.dataset import Dataset
from salt_common.data.loading import load_dataset

TIMM_MODELS = (
    "mobilenetv3_large_100.ra_in1k",
    "efficientnet_b0.ra_in1k",
    "convnext_atto.d2_in1k",
    "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
)


@dataclass(frozen=True)
class Case:
    """One row of the results. `images_per_class` training images are sampled for each seed, or all if it is None."""

    server_options: tuple[str, ...]
    dataset: Dataset
    drop_rate: float = 0.0
    images_per_class: int | None = None
    train_options: tuple[str, ...] = ()


def run_trial(case: Case, address: str, seed: int) -> dict:
    """Train once. Under drops, also evaluate the adapter on a lossless channel."""
    dataset = case.dataset
    if case.images_per_class:
        dataset = replace(dataset, train=sample_per_class(dataset.train, case.images_per_class, seed))
    with tempfile.TemporaryDirectory() as directory:
        shared_options = ("--server", address, "--data", write_dataset(dataset, Path(directory)), "--json")
        adapter_directory = Path(directory, "adapter")
        options = ("--seed", seed, "--loss-rate", case.drop_rate, "--out", adapter_directory, *case.train_options)
        start = time.perf_counter()
        summary, peak_mb = run_with_peak_memory(build_module_command("salt_client", "train", *shared_options, *options))
        result = summary["accuracy"] | {
            "kept": summary["adapter_kept"],
            "test_images": summary["images"]["test"],
            "wall_seconds": round(time.perf_counter() - start),
            "peak_mb": peak_mb,
            "samples_per_second": round(summary["training"]["samples"] / summary["training"]["seconds"]),
        }
        if case.drop_rate:
            options = ("--adapter", adapter_directory, "--loss-rate", 0)
            lossless = run_json_command(build_module_command("salt_client", "eval", *shared_options, *options))
            result["adapted_at_no_loss"] = lossless["accuracy"]
    return result


def main(
    model: Annotated[str, typer.Option(help="A CIFAR-10 model directory.")],
    photos: Annotated[str, typer.Option(help="Class directories of photos, under train/ and test/.")],
    data: str = "cifar10",
    classes: str = "airplane,automobile,bird,cat,deer",
    seed: Annotated[list[int] | None, typer.Option(help="Default: 0, 1 and 2.")] = None,
    only: Annotated[list[str] | None, typer.Option(help="The name of a case.")] = None,
    out: Path = Path("benchmarks/results/accuracy.json"),
) -> None:
    """Run each case with each seed. Results in --out that --only and --seed exclude are kept."""
    cifar = Case(("--model", model, "--split", "AfterBlock2"), load_dataset(data, classes.split(",")))
    resnet = Case(("--model", "timm/resnet18.a1_in1k"), load_dataset(photos))
    degraded = replace(
        cifar.dataset, train=degrade_images(cifar.dataset.train), test=degrade_images(cifar.dataset.test)
    )
    cases = {
        "photos": resnet,
        "clean": cifar,
        "clean, fp32": replace(cifar, train_options=("--codec", "fp32")),
        "lossy": replace(cifar, drop_rate=0.75),
        "poor camera": replace(cifar, dataset=degraded, images_per_class=2000),
        "clean, ten a class": replace(cifar, images_per_class=10),
        "photos, ten a class": replace(resnet, images_per_class=10),
    }
    cases |= {name: Case(("--model", f"timm/{name}"), resnet.dataset, images_per_class=10) for name in TIMM_MODELS}
    for name in only or cases:
        command = build_module_command("salt_server", "serve", "--listen", "127.0.0.1:0", *cases[name].server_options)
        with run_server(command) as address:
            for trial_seed in seed or range(3):
                record_result(out, f"{name}: seed {trial_seed}", run_trial(cases[name], address, trial_seed))


if __name__ == "__main__":
    typer.run(main)
