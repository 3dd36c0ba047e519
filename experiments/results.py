"""Stores the raw results in one JSON file, which is replaced after each cell so that a run can resume."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmarks.processes import describe_hardware
from experiments.cells import Cell, Profile
from salt_client import DEFAULT, PAPER
from salt_common.data.loading import load_dataset
from salt_common.errors import InputError
from salt_common.utils.files import write_file_atomically
from salt_common.utils.formats import check_format, encode_json, read_json
from salt_server.models.loading import load_model

FORMAT = 1


@dataclass(frozen=True)
class Source:
    """A backbone and its data, as the commands name them. A `model` of None is the demo model."""

    model: str | None
    data: str

    def compute_digests(self) -> dict[str, str]:
        """Return the digests of the model and the data."""
        model = load_model(self.model)
        dataset = load_dataset(self.data)
        digest = hashlib.sha256()
        for split in (dataset.train, dataset.test):
            digest.update(split.labels)
            for image in split.images:
                digest.update(image.read_bytes() if isinstance(image, Path) else image.tobytes())
        return {"model": model.compute_format_1_fingerprint(""), "data": digest.hexdigest()}


class Results:
    """The results of one profile. Refuses to mix results of different profiles, recipes, models or data."""

    def __init__(self, path: Path, profile: Profile) -> None:
        self._path = path
        self.profile = profile
        self._document = read_json(path) if path.exists() else {"format": FORMAT}
        check_format(self._document, FORMAT, path)
        self._require_match(self._document, "profile", asdict(profile))
        self.hardware: list[dict[str, Any]] = self._document.setdefault("hardware", [])
        self._cells: dict[str, dict[str, Any]] = self._document.setdefault("cells", {})

    def register_source(self, name: str, source: Source) -> None:
        """Record the recipes and `source` for the data set `name`. Raise InputError if other ones are stored."""
        self._require_match(self._document, "recipes", [asdict(DEFAULT), asdict(PAPER)], "version of the recipes")
        for part, digest in source.compute_digests().items():
            self._require_match(
                self._document.setdefault("sources", {}).setdefault(name, {}), part, digest, f"{name} {part}"
            )

    def add_result(self, cell: Cell, result: dict[str, Any]) -> None:
        """Store the result of `cell`, and rewrite the file."""
        if describe_hardware() not in self.hardware:
            self.hardware.append(describe_hardware())
        self._cells[cell.name] = result
        write_file_atomically(self._path, encode_json(self._document))

    def __contains__(self, cell: Cell) -> bool:
        return cell.name in self._cells

    def __getitem__(self, cell: Cell) -> dict[str, Any]:
        return self._cells[cell.name]

    def _require_match(self, stored: dict[str, Any], key: str, value: object, label: str | None = None) -> None:
        expected = json.loads(json.dumps(value))
        if stored.setdefault(key, expected) != expected:
            raise InputError(f"{self._path} was made with another {label or key}. Use the same, or another --out.")
