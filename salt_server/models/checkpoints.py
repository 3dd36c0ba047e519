"""Reads the state dicts in a checkpoint, without running any code that the file names."""

import contextlib
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from salt_common.errors import InputError, summarize_error
from salt_common.utils.formats import read_json
from salt_common.utils.input_files import reject_special_file

Weights = dict[str, torch.Tensor]

# The names that accelerate, transformers and timm give the weights in a directory.
_FILE_NAMES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
# torch.compile, activation checkpointing and FSDP insert these at any depth of a key.
_WRAPPER_NAMES = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
_MAX_ENTRY_DEPTH = 3


def read_checkpoint(path: Path) -> dict[str, Weights]:
    """Return each state dict in `path` by its dotted key. That of a file which is itself a state dict is empty.

    Args:
        path: A safetensors file, a file that torch saved, the JSON index of shards, or a directory with one of those.

    Raises:
        InputError: The file is unreadable, or is in another format.
    """
    if path.is_dir():
        path = _find_weights_file(path)
    try:
        if path.name.endswith(".index.json"):
            shard_names = sorted(set(read_json(path)["weight_map"].values()))
            checkpoint = {key: value for name in shard_names for key, value in _read_file(path.parent / name).items()}
        else:
            checkpoint = _read_file(path)
        return dict(_find_state_dicts(checkpoint, ()))
    except InputError:
        raise
    except Exception as error:  # unpickling raises many exception types
        reason = summarize_error(error.__context__ or error)  # torch's own message advises an unsafe load
        raise InputError(
            f"Cannot read weights from {path}: {reason}.\nSave the model's state_dict() as safetensors."
        ) from error


class _InertObject:
    """Replaces every class and function that a pickle names and torch does not allow, such as hyperparameters.

    torch's restricted unpickler sets items only on plain dictionaries, so a call that may create a mapping returns one.
    """

    def __new__(cls, *args: object) -> Any:
        return super().__new__(cls) if args else OrderedDict()

    def __setstate__(self, state: object) -> None:
        pass


def _find_weights_file(directory: Path) -> Path:
    for name in _FILE_NAMES:
        if (directory / name).exists():
            return directory / name
    raise InputError(f"{directory} has no {_FILE_NAMES[0]} or {_FILE_NAMES[2]}. Give the file of the weights.")


def _read_file(path: Path) -> Any:
    reject_special_file(path)
    if path.suffix.lower() == ".safetensors":
        return safetensors.torch.load_file(path)
    with _replace_unsafe_globals(path):
        return torch.load(path, map_location="cpu", weights_only=True)


def _replace_unsafe_globals(path: Path) -> contextlib.AbstractContextManager:
    if torch.__version__ < "2.6.0a0" or not zipfile.is_zipfile(path):  # torch cannot list the globals
        return contextlib.nullcontext()
    replacements: dict[str, Any] = dict.fromkeys(
        torch.serialization.get_unsafe_globals_in_checkpoint(path), _InertObject
    )
    replacements["collections.defaultdict"] = lambda *_: {}
    replacements["collections.deque"] = lambda *_: []
    return torch.serialization.safe_globals([(value, name) for name, value in replacements.items()])


def _find_state_dicts(value: object, keys: tuple[str, ...]) -> Iterator[tuple[str, Weights]]:
    if not isinstance(value, dict) or len(keys) > _MAX_ENTRY_DEPTH:
        return
    items = dict(_iterate_module_state(value)) if hasattr(value, "_modules") else value
    weights = {
        ".".join(part for part in key.split(".") if part not in _WRAPPER_NAMES): item.detach()
        for key, item in items.items()
        if isinstance(key, str) and isinstance(item, torch.Tensor)
    }
    if weights:
        yield ".".join(keys), weights
    for key, item in items.items():
        yield from _find_state_dicts(item, (*keys, str(key)))


def _iterate_module_state(module: Any, prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yield the state dict of a whole pickled module, of which `_InertObject` has left only the attributes."""
    for name, tensor in (module._parameters | module._buffers).items():
        if name not in getattr(module, "_non_persistent_buffers_set", ()):
            yield prefix + name, tensor
    for name, child in module._modules.items():
        if child is not None:
            yield from _iterate_module_state(child, f"{prefix}{name}.")
