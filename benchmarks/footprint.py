"""Measures the client's start-up times, and its peak memory against the number of images."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from PIL import Image

from benchmarks.processes import build_module_command, record_result, run_server, run_with_peak_memory
from salt_common.data.loading import load_dataset

_CLIENT_WITHOUT_TORCH = [
    sys.executable,
    "-c",
    "import sys; sys.modules['torch'] = None; from salt_client.cli import main; main()",
]


def time_first_line(command: list[str]) -> float:
    """Return the seconds until `command` prints its first line, as the median of five runs."""
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            if not process.stdout.readline():
                raise SystemExit(f"{command} printed nothing.")
            seconds.append(time.perf_counter() - start)
            process.stdout.read()
    return statistics.median(seconds)


def predict_labels(command: list[str]) -> np.ndarray:
    """Return the labels that a `predict --json` command prints."""
    lines = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()
    return np.array([json.loads(line)["label"] for line in lines])


def write_crops(photos: str, count: int, output_directory: Path) -> None:
    """Write a data set of `count` distinct crops of the photos."""
    dataset = load_dataset(photos)
    photo_indices = np.resize(np.random.default_rng(0).permutation(len(dataset.train)), count)
    for crop_index, photo_index in enumerate(photo_indices):
        path = output_directory / dataset.classes[dataset.train.labels[photo_index]] / f"{crop_index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        with Image.open(dataset.train.images[photo_index]) as photo:
            margin = crop_index // len(dataset.train)
            photo.crop((margin, margin, photo.width, photo.height)).save(path)


def main(
    photos: Annotated[str, typer.Option(help="Class directories of photos, under train/ and test/.")],
    model: str = "timm/resnet18.a1_in1k",
    out: Path = Path("benchmarks/results/footprint.json"),
) -> None:
    """Train on 1,000 and on 10,000 images, and predict with and without torch."""
    serve = build_module_command("salt_server", "serve", "--listen", "127.0.0.1:0", "--model", model)
    with run_server(serve) as address, tempfile.TemporaryDirectory() as directory:
        shared_options = ["--server", address, "--json"]

        def measure_training_memory(image_count: int, epochs: int) -> int:
            data_directory = Path(directory, f"data-{image_count}")
            write_crops(photos, image_count, data_directory)
            options = ("--data", data_directory, "--epochs", epochs, "--out", f"{directory}/adapter-{image_count}")
            return run_with_peak_memory(build_module_command("salt_client", "train", *shared_options, *options))[1]

        peak_mb = {1000: measure_training_memory(1000, epochs=5)}
        adapter = f"{directory}/adapter-1000"
        export = f"{directory}/export"
        subprocess.run(build_module_command("salt_client", "export", "--adapter", adapter, "--out", export), check=True)
        predict_export = [*_CLIENT_WITHOUT_TORCH, "predict", *shared_options, "--adapter", export]
        predict_adapter = build_module_command("salt_client", "predict", *shared_options, "--adapter", adapter)
        test_directory = f"{photos}/test"
        is_same = predict_labels([*predict_export, test_directory]) == predict_labels(
            [*predict_adapter, test_directory]
        )
        seconds = {
            "salt-client --help": time_first_line(build_module_command("salt_client", "--help")),
            "salt-server --help": time_first_line(build_module_command("salt_server", "--help")),
            "first torch-free answer": time_first_line([*predict_export, str(load_dataset(photos).test.images[0])]),
        }
        record_result(out, "start", {"seconds": seconds, "same_labels": float(is_same.mean()), "images": len(is_same)})
        peak_mb[10_000] = measure_training_memory(10_000, epochs=2)
        record_result(out, "peak_mb", peak_mb)


if __name__ == "__main__":
    typer.run(main)
