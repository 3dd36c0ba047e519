"""Selects a network's weights in a vendor's checkpoint, and loads them."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from salt_common.errors import InputError
from salt_server.models.checkpoints import Weights, read_checkpoint

log = logging.getLogger(__name__)

Shape = tuple[int, ...]

# Format 1 read the first of these entries, so they take precedence over any other that matches.
_PREFERRED_ENTRIES = ("state_dict", "model_state_dict", "model", "")
_AVERAGED_ENTRY = re.compile(r"(?<![a-z])(ema|swa|averaged?)(?![a-z])", re.IGNORECASE)
_TRAINING_KEY = re.compile(r"(\w+_)?(criterion|loss)(_\w+)?\.")
_MAX_LISTED_KEYS = 3


@dataclass(frozen=True)
class WeightsFile:
    """A checkpoint, as `read_checkpoint` accepts it.

    Attributes:
        path: The file or directory.
        entry: The dotted key of the state dict, followed by any prefix of its keys. None selects it automatically.
    """

    path: Path
    entry: str | None = None


@dataclass(frozen=True)
class _Candidate:
    """The tensors of one state dict that have one prefix. `other_layers` are the matrices of no candidate."""

    name: str
    entry: str
    weights: Weights
    other_layers: list[str]


def select_weights(file: WeightsFile, network: nn.Module) -> Weights:
    """Return the tensors in `file` whose keys best match those of `network`, without the prefixes of wrappers.

    Raises:
        InputError: The file is unreadable, has no such entry, or leaves open which weights are meant.
    """
    candidates = _find_candidates(read_checkpoint(file.path), set(network.state_dict()), file.entry)
    if not candidates:
        subject = "tensors" if file.entry is None else f"entry {file.entry!r}"
        raise InputError(f"{file.path} has no {subject}. Give the model's state_dict(), or name its key in the file.")
    selected = _select_candidate(candidates, file.path)
    if file.entry is None and selected.other_layers:
        raise InputError(
            f"{file.path} has layers outside {selected.name!r}: {', '.join(selected.other_layers[:_MAX_LISTED_KEYS])}."
            f"\nBuild the whole model with --model module:function, or omit them with --weights-entry {selected.name}."
        )
    alternatives = [candidate.name for candidate in candidates if candidate is not selected]
    if alternatives:
        log.warning(
            "Using %sentry %r of %s, and not %s. Select another with --weights-entry.",
            "the raw weights in " if any(map(_AVERAGED_ENTRY.search, alternatives)) else "",
            selected.name,
            file.path,
            " or ".join(map(repr, alternatives)),
        )
    elif selected.name:
        log.info("Using entry %r of %s.", selected.name, file.path)
    return selected.weights


def load_weights(network: nn.Module, weights: Weights, source: Path) -> None:
    """Copy `weights` into `network`. Integer buffers may be absent. `source` names the file in the error message.

    Raises:
        InputError: A floating-point tensor is missing or unexpected, or has another shape.
    """
    expected_shapes, actual_shapes = get_shapes(network, weights)
    mismatched_keys = [
        name for name in expected_shapes | actual_shapes if expected_shapes.get(name) != actual_shapes.get(name)
    ]
    if mismatched_keys:
        raise create_mismatch_error(source, mismatched_keys, actual_shapes, expected_shapes)
    network.load_state_dict(weights, strict=False)


def get_shapes(network: nn.Module, weights: Weights) -> tuple[dict[str, Shape], dict[str, Shape]]:
    """Return the shapes of the tensors that must match, in `network` and in `weights`."""
    state = network.state_dict()
    expected_shapes = {name: tuple(tensor.shape) for name, tensor in state.items() if tensor.is_floating_point()}
    actual_shapes = {
        name: tuple(tensor.shape)
        for name, tensor in weights.items()
        if name in expected_shapes
        or (tensor.is_floating_point() and not name.endswith("num_batches_tracked") and not _TRAINING_KEY.match(name))
    }
    return expected_shapes, actual_shapes


def create_mismatch_error(
    source: Path | str, keys: Sequence[str], actual_shapes: Mapping[str, Shape], expected_shapes: Mapping[str, Shape]
) -> InputError:
    """Return an error that has one of `keys` for each kind of mismatch: missing, unexpected, or of another shape."""
    key_by_kind: dict[tuple[bool, bool], str] = {}
    for key in keys:
        key_by_kind.setdefault((key in actual_shapes, key in expected_shapes), key)
    descriptions = "; ".join(
        f"{key} is {actual_shapes.get(key, 'absent')} in the file, "
        f"and {expected_shapes.get(key, 'absent')} in the model"
        for key in key_by_kind.values()
    )
    return InputError(
        f"{source} does not match the model in {len(keys)} tensors: {descriptions}.\n"
        "Name the architecture that the weights are for, or build a modified one with --model module:function."
    )


def _find_candidates(entries: Mapping[str, Weights], model_keys: set[str], requested: str | None) -> list[_Candidate]:
    """Return the candidates with the most keys of the model. If there are several, each is a whole copy of it."""
    match_counts: Counter[tuple[str, str]] = Counter()
    for entry, weights in entries.items():
        match_counts[entry, ""] = 0
        for key in weights:
            match_counts.update(
                (entry, prefix) for prefix in _iterate_prefixes(key) if key[len(prefix) :] in model_keys
            )
    names = {(entry, prefix): f"{entry}.{prefix}".strip(".") for entry, prefix in match_counts}
    eligible = [pair for pair, name in names.items() if requested is None or f".{requested}." in f".{name}."]
    max_count = max((match_counts[pair] for pair in eligible), default=0)
    best_pairs = [pair for pair in eligible if match_counts[pair] == max_count]
    candidates = []
    for entry, prefix in best_pairs:
        weights = {key[len(prefix) :]: tensor for key, tensor in entries[entry].items() if key.startswith(prefix)}
        prefixes = tuple(other_prefix for other_entry, other_prefix in best_pairs if other_entry == entry)
        other_layers = [
            key
            for key, tensor in entries[entry].items()
            if key.endswith("weight") and tensor.ndim > 1 and not (key.startswith(prefixes) or _TRAINING_KEY.match(key))
        ]
        candidates.append(_Candidate(names[entry, prefix], entry, weights, other_layers))
    # Where no key matches, the largest state dict gives the most useful error.
    return candidates if max_count else sorted(candidates, key=lambda candidate: len(candidate.weights))[-1:]


def _iterate_prefixes(key: str) -> Iterator[str]:
    yield ""
    yield from (key[: match.end()] for match in re.finditer(r"\.", key))


def _select_candidate(candidates: list[_Candidate], path: Path) -> _Candidate:
    remaining = [candidate for candidate in candidates if not _AVERAGED_ENTRY.search(candidate.name)] or candidates
    for entry in _PREFERRED_ENTRIES:
        remaining = [candidate for candidate in remaining if candidate.entry == entry] or remaining
    if len(remaining) > 1:
        names = ", ".join(repr(candidate.name) for candidate in remaining)
        raise InputError(f"{path} has several sets of weights for the model: {names}. Select one with --weights-entry.")
    return remaining[0]
