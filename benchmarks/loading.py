"""Measures how long many tiny images take to load from a directory, a CSV and a .zip. See docs/data.md."""

import io
import json
import re
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from PIL import Image

from salt_client.data.preparation import prepare_data_splits
from salt_common.data.loading import load_dataset
from salt_common.data.preprocessing import Preprocessing
from salt_common.utils.progress import ignore_progress

_CLASS_COUNT = 10
_IMAGE_SIDE = 8


def write_sources(root: Path, image_count: int) -> dict[str, Path]:
    """Write the same images as class directories, as a table of their paths or ids, and as an archive."""
    rng = np.random.default_rng(0)
    path_lines = ["path,label"]
    id_lines = ["id,label"]
    with zipfile.ZipFile(root / "images.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for index in range(image_count):
            label = f"class{index % _CLASS_COUNT}"
            name = f"images/{label}/{index:07d}.png"
            content = io.BytesIO()
            Image.fromarray(rng.integers(0, 256, (_IMAGE_SIDE, _IMAGE_SIDE, 3), np.uint8)).save(content, "PNG")
            if index < _CLASS_COUNT:
                (root / name).parent.mkdir(parents=True)
            (root / name).write_bytes(content.getvalue())
            archive.writestr(name, content.getvalue())
            path_lines.append(f"{name},{label}")
            id_lines.append(f"{index:07d},{label}")
    (root / "paths.csv").write_text("\n".join(path_lines))
    (root / "ids.csv").write_text("\n".join(id_lines))
    names = {"directory": "images", "csv_paths": "paths.csv", "csv_ids": "ids.csv", "zip": "images.zip"}
    return {form: root / name for form, name in names.items()}


def measure_source(source: Path) -> dict[str, Any]:
    """Return this process's costs after listing `source`, and after also decoding and splitting it as `train` does."""
    start_times = {"cpu_seconds": time.process_time(), "wall_seconds": time.perf_counter()}

    def read_costs() -> dict[str, float]:
        (peak_kib,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        return {
            "cpu_seconds": round(time.process_time() - start_times["cpu_seconds"], 2),
            "wall_seconds": round(time.perf_counter() - start_times["wall_seconds"], 2),
            "peak_mb": round(int(peak_kib) * 1024 / 1e6),
        }

    dataset = load_dataset(source)
    listing_costs = read_costs()
    with prepare_data_splits(dataset, Preprocessing((3, _IMAGE_SIDE, _IMAGE_SIDE)), ignore_progress) as splits:
        test_digest = int(np.bitwise_xor.reduce(splits.images.digests[splits.test]))
        return {"listing": listing_costs, "loading": read_costs(), "test_digest": test_digest}


def main(
    out: Path = Path("benchmarks/results/loading.json"),
    image_count: int = 100_000,
    source: Annotated[Path | None, typer.Option(hidden=True)] = None,
) -> None:
    if source:
        print(json.dumps(measure_source(source)))
        return
    with tempfile.TemporaryDirectory() as directory:
        results = {}
        for form, path in write_sources(Path(directory), image_count).items():
            command = [sys.executable, "-m", "benchmarks.loading", "--source", str(path)]
            results[form] = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    if len({result.pop("test_digest") for result in results.values()}) > 1:
        sys.exit("The forms gave different test splits.")
    ratios = {
        form: {
            stage: {name: round(value / results["directory"][stage][name], 2) for name, value in costs.items()}
            for stage, costs in result.items()
        }
        for form, result in results.items()
    }

    # It imports torch, whose memory would hide the differences between the children, which import this module.
    from benchmarks.processes import record_result

    record_result(out, "loading", {"image_count": image_count, "costs": results, "ratios_to_directory": ratios})


if __name__ == "__main__":
    typer.run(main)
