"""Compares CKKS and secret sharing with plain prediction, on two servers over loopback."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import salt_client
from benchmarks.processes import build_module_command, record_result, run_server
from salt_common.data.dataset import DataSplit
from salt_common.data.loading import load_dataset

_RESULTS_PATH = Path("benchmarks/results/encrypted.json")
_WARM_UP_COUNT = 3

Model = Annotated[str, typer.Option(help="As for salt-server serve.")]
Split = Annotated[str, typer.Option(help="A split whose tail is affine.")]
Data = Annotated[str, typer.Option(help="Its test images are used.")]
Count = Annotated[int | None, typer.Option(help="How many of them, evenly spaced. Default: all.")]

app = typer.Typer(add_completion=False)


@contextmanager
def open_predictors(model: str, split: str) -> Iterator[tuple[str, dict[str, salt_client.Predictor]]]:
    """Yield the case's name, and a predictor with default settings for each mode."""
    command = build_module_command(
        "salt_server", "serve", "--model", model, "--split", split, "--listen", "127.0.0.1:0"
    )
    with ExitStack() as stack:
        first_address, second_address = (stack.enter_context(run_server(command)) for _ in range(2))
        connection = stack.enter_context(salt_client.connect(first_address))
        modes = {"plain": {}, "ckks": {"encrypted": True}, "shares": {"second_server": second_address}}
        info = connection.description
        yield (
            f"{info.model}, {np.prod(info.feature_shape)} features, {len(info.classes)} classes",
            {mode: stack.enter_context(salt_client.Predictor(connection, **modes[mode])) for mode in modes},
        )


def load_images(data: str, count: int | None) -> DataSplit:
    """Return `count` evenly spaced test images, or all of them."""
    test = load_dataset(data).test
    return test[np.linspace(0, len(test) - 1, min(count or len(test), len(test))).astype(int)]


@app.command("agreement")
def measure_agreement(model: Model, split: Split, data: Data, count: Count = None, out: Path = _RESULTS_PATH) -> None:
    """Count the images whose label is the plain one."""
    images = load_images(data, count).images
    with open_predictors(model, split) as (case, predictors):
        predictions = {mode: predictor.predict_batch(images) for mode, predictor in predictors.items()}
    expected = predictions.pop("plain")
    result: dict[str, Any] = {"images": len(images)}
    for mode, actual in predictions.items():
        pairs = list(zip(actual, expected, strict=True))
        result[mode] = {
            "same_label": sum(first.class_index == second.class_index for first, second in pairs),
            "max_probability_difference": max(abs(first.probability - second.probability) for first, second in pairs),
        }
    record_result(out, f"agreement: {case}", result)


@app.command("time")
def measure_time(model: Model, split: Split, data: Data, count: Count = 200, out: Path = _RESULTS_PATH) -> None:
    """Time one prediction at a time, from the image to the label. The modes alternate for each image."""
    images = load_images(data, count).images
    with open_predictors(model, split) as (case, predictors):
        for _ in range(_WARM_UP_COUNT):
            for predictor in predictors.values():
                predictor(images[0])
        rows = [[predictor(image) for predictor in predictors.values()] for image in images]
        head_ms = [time_head(predictors["plain"], image) for image in images]
    result: dict[str, Any] = {"images": len(images), "median_device_ms": round(float(np.median(head_ms)), 2)}
    for mode, predictions in zip(predictors, zip(*rows, strict=True), strict=True):
        milliseconds = [prediction.milliseconds for prediction in predictions]
        result[mode] = {
            "median_ms": round(float(np.median(milliseconds)), 2),
            "max_ms": round(max(milliseconds), 2),
            "bytes_up": round(np.mean([prediction.bytes_up for prediction in predictions])),
        }
    record_result(out, f"time: {case}", result)


def time_head(predictor: salt_client.Predictor, image: Any) -> float:
    """Return the milliseconds from `image` to its features, which all modes share."""
    start_time = time.perf_counter()
    predictor.compute_features(predictor.preprocessing.resize_and_crop(image)[None])
    return 1e3 * (time.perf_counter() - start_time)


if __name__ == "__main__":
    app()
