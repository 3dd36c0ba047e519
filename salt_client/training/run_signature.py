"""The signature of a run: the inputs that must be equal for a checkpoint to be resumed."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from salt_client.data.preparation import DataSplits
from salt_client.remote.tail_client import TailClient
from salt_client.training.recipe import Recipe
from salt_common.utils.documents import dump_document

_STORED_KEYS = {
    "architecture": "body",
    "clip": "cap",
    "distillation_weight": "pull",
    "fallback_to_baseline": "never_worse",
    "label_smoothing": "smoothing",
    "loss_tolerance": "slack",
    "max_transmissions": "sends",
    "normalize_contrast": "contrast",
    "optimizer": "muon",
    "output_relu": "rectify",
    "pipeline_depth": "in_flight",
    "randomize_drop_rate": "spread_loss",
    "surrogate_pretraining": "rehearse",
}
"""The stored key of each `Recipe` field that has another name than in format 1."""

_FIELD_NAMES = {key: name for name, key in _STORED_KEYS.items()}
_MISSING = object()


def build_run_signature(tail_client: TailClient, splits: DataSplits, recipe: Recipe, seed: int) -> dict[str, Any]:
    """Return a JSON object that identifies the model, the data, the channel, the requested recipe and the seed."""
    data_digest = hashlib.sha256()
    for indices in (splits.train, splits.validation):
        for array in (indices, splits.images.digests[indices], splits.labels[indices]):
            data_digest.update(array.tobytes())
    recipe_values = dump_document(recipe) | {"optimizer": recipe.optimizer == "muon"}  # stored as a boolean
    signature = {
        "model": tail_client.model_info.fingerprint,
        "classes": splits.classes,
        "data": data_digest.hexdigest(),
        **dump_document(tail_client.channel),
        **{_STORED_KEYS.get(name, name): value for name, value in recipe_values.items()},
        "seed": seed,
    }
    return json.loads(json.dumps(signature))  # converts tuples to lists, as storing it does


def find_differences(current: Mapping[str, Any], stored: Mapping[str, Any], defaults: Mapping[str, Any]) -> list[str]:
    """Return the name of each setting that differs between two signatures, or exists in only one of them.

    `defaults` maps dotted keys to the values to assume if `stored` lacks them.
    """
    current_values = _flatten_signature(current)
    stored_values = {**defaults, **_flatten_signature(stored)}
    return [
        _FIELD_NAMES.get(key, key)
        for key in current_values | stored_values
        if current_values.get(key, _MISSING) != stored_values.get(key, _MISSING)
    ]


def _flatten_signature(signature: Mapping[str, Any]) -> dict[str, Any]:
    """Map the dotted key of each leaf to its value. Nesting deeper than `codecs.gradient.encoding` is a leaf."""
    leaves = dict(signature)
    for _ in range(2):
        for key, value in list(leaves.items()):
            if isinstance(value, dict) and value:
                del leaves[key]
                leaves |= {f"{key}.{name}": item for name, item in value.items()}
    return leaves
