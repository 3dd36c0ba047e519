"""Splits the smallest model of each timm family with random weights, and compares its outputs with the whole model's.

    python -m benchmarks.timm_families [--head-fraction F] [FAMILY ...]

A family is a module of timm.models. Named families replace their entries in the results file.
"""

import argparse
import gc
import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from timm.data import resolve_model_data_config
from torch import nn

from salt_common.errors import SaltError, summarize_error
from salt_common.onnx.session import OnnxGraph
from salt_server.models.model import Model
from salt_server.models.preprocessing_files import convert_timm_config
from salt_server.partitioning.head_export import export_head
from salt_server.partitioning.partition import extract_head
from salt_server.runtime.split_builder import ServedSplit, SplitBuilder

RESULTS_PATH = Path(__file__).parent / "results" / "timm-families.json"
TOLERANCE = 1e-3
MAX_INPUT_SIDE = 300
REDUCED_INPUT_SIDE = 224


def select_smallest_member(family: str) -> str:
    """Return the model with the fewest parameters."""

    def count_parameters(name: str) -> int:
        with torch.device("meta"):
            return sum(parameter.numel() for parameter in timm.create_model(name).parameters())

    return min(timm.list_models(module=family), key=count_parameters)


def create_random_model(name: str) -> Model:
    """Return a model in which every branch affects the logits, and batch norms have realistic statistics."""
    torch.manual_seed(0)
    config = timm.get_pretrained_cfg(name)
    options = {}
    if config and config.input_size[-1] > MAX_INPUT_SIDE and config.fixed_input_size:
        options["img_size"] = REDUCED_INPUT_SIDE
    network = timm.create_model(name, num_classes=10, **options).eval().requires_grad_(False)
    data_config = resolve_model_data_config(network)
    if data_config["input_size"][-1] > MAX_INPUT_SIDE:
        data_config["input_size"] = (3, REDUCED_INPUT_SIDE, REDUCED_INPUT_SIDE)
    model = Model(name, network, convert_timm_config(data_config))
    for parameter in network.parameters():
        if parameter.numel() and parameter.abs().max() < 1e-3:  # timm starts residual branches at or near zero
            parameter.normal_(0, 0.1 if parameter.squeeze().ndim < 2 else 0.02)
    norms = [module for module in network.modules() if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d)]
    for norm in norms:
        norm.training = True
        norm.momentum = 1.0
        norm.eps = 0.01  # a channel that is constant in so few images would amplify rounding errors
    if norms:
        network(model.create_calibration_batch(3))
    network.eval()
    return model


def measure_error(split: ServedSplit, features: np.ndarray, expected: np.ndarray) -> float:
    """Return the relative error of the optimized tail's logits. Raise ValueError if its gradient is unusable."""
    forward_pass = split.tail.forward_with_graph(features, exact=True)
    error = np.linalg.norm(forward_pass.get_logits() - expected) / np.linalg.norm(expected)
    gradient = forward_pass.compute_gradient(expected)
    if not np.isfinite(gradient).all() or not gradient.any():
        raise ValueError(f"the gradient at {split.name} is zero or not finite")
    return float(f"{error:.2g}")


def measure_model(name: str, head_fraction: float) -> dict[str, Any]:
    """Compare the outputs at the default split with torch's head, and at an earlier one with the ONNX head."""
    model = create_random_model(name)
    inputs = model.create_calibration_batch(3).flip(3)  # not the images, nor the batch size, of the server's own checks
    expected = model.network(inputs).numpy()
    builder = SplitBuilder(model, None, torch.device("cpu"), fp32=True)
    *_, default_point = points = builder.split_points
    features = extract_head(builder.traced, default_point)(inputs.clone()).numpy()
    default_error = measure_error(builder.build_split(default_point.name), features, expected)
    max_macs = head_fraction * builder.traced.total_macs
    early_point = [points[0], *(point for point in points if point.head_macs <= max_macs)][-1]
    early_split = builder.build_split(early_point.name)
    head, _ = export_head(extract_head(builder.traced, early_point), name, inputs.flip(2), in_subprocess=False)
    onnx_error = measure_error(early_split, OnnxGraph(head, "cpu")(inputs.numpy()), expected)
    return {
        "status": "works" if default_error <= TOLERANCE and onnx_error <= TOLERANCE else "incorrect",
        "default_split": default_point.name,
        "default_error": default_error,
        "onnx_split": early_point.name,
        "onnx_error": onnx_error,
    }


def measure_family(family: str, head_fraction: float) -> dict[str, Any]:
    gc.collect()
    start_time = time.process_time()
    name = select_smallest_member(family)
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["SALT_CACHE"] = cache_directory
        try:
            result = measure_model(name, head_fraction)
        except SaltError as error:
            result = {"status": "refused", "reason": str(error)}
        except Exception as error:
            result = {"status": "crashed", "reason": summarize_error(error)}
    return {
        "model": name,
        "head_fraction": head_fraction,
        **result,
        "cpu_seconds": round(time.process_time() - start_time, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("families", nargs="*", metavar="FAMILY", help="default: all")
    parser.add_argument(
        "--head-fraction",
        type=float,
        default=0.0,
        help="the ONNX head's largest share of the multiply-adds; 0 is the first split, and 1 the default (slow)",
    )
    args = parser.parse_args()
    families = args.families
    gc.set_threshold(200_000)  # the exporter otherwise spends much of its time in collections
    results = json.loads(RESULTS_PATH.read_text())["families"] if families and RESULTS_PATH.exists() else {}
    for family in families or timm.list_modules():
        results[family] = measure_family(family, args.head_fraction)
        print(family, results[family], flush=True)
        document = {"timm": timm.__version__, "torch": torch.__version__, "families": dict(sorted(results.items()))}
        RESULTS_PATH.write_text(json.dumps(document, indent=2) + "\n")
    working_count = sum(result["status"] == "works" for result in results.values())
    print(f"{working_count} of {len(results)} families work.")


if __name__ == "__main__":
    main()
