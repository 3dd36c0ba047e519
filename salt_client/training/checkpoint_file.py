"""The checkpoint's file format: safetensors, with a JSON document in the metadata. docs/formats.md describes it.

A key that a file lacks takes its field's default. So the default of a field that was added after format 1 must be the
behavior of format 1.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import safetensors.torch
import torch
from pydantic import Field

from salt_client.artifacts.schema import Nonce
from salt_client.training.result import EpochMetrics
from salt_client.training.settings import TrainingSettings
from salt_common.errors import InputError, UnregisteredNameError, summarize_error
from salt_common.utils.documents import (
    FORBID_UNKNOWN_KEYS,
    add_checksum,
    dump_document,
    parse_document,
    verify_checksum,
)
from salt_common.utils.files import check_regular_file, write_private_file
from salt_common.utils.formats import MAX_JSON_BYTES, check_format, parse_json

FORMAT = 2
MAX_CHECKPOINT_BYTES = 8 << 30

Tensors = dict[str, torch.Tensor]

# RuntimeError covers RecursionError from nested JSON, and torch's errors for an invalid shape.
_PARSE_ERRORS = (safetensors.SafetensorError, LookupError, TypeError, ValueError, RuntimeError)


@dataclass(frozen=True)
class Choices:
    """The only fields of `TrainingSettings` that format 1 stores. Format 2 keeps the key, and reads `settings`."""

    subset_readout: Annotated[bool, Field(alias="select")]
    flip: Annotated[bool, Field(alias="mirror")]
    cut_mix: Annotated[bool, Field(alias="mix")]


@dataclass(frozen=True)
class CheckpointMetadata:
    """The JSON document of a checkpoint.

    Attributes:
        signature: The result of `build_run_signature`.
        nonce: The nonce of the run's noise.
        settings: The run's settings. None in format 1, and in a checkpoint that holds only a nonce.
        choices: None in a checkpoint that holds only a nonce.
        history: The metrics of each completed epoch. None in a checkpoint that holds only a nonce.
        samples: The number of samples whose gradient was computed.
        seconds: The training time.
        format: The format version.
        sha256: The result of `hash_tensors`. None in format 1.
    """

    __pydantic_config__ = FORBID_UNKNOWN_KEYS

    signature: Annotated[dict[str, Any], Field(alias="identity")]
    nonce: Nonce
    settings: TrainingSettings | None = None
    choices: Choices | None = None
    history: tuple[EpochMetrics, ...] | None = None
    samples: Annotated[int, Field(ge=0, lt=2**63)] = 0
    seconds: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0
    format: int = FORMAT
    sha256: str | None = None

    def __post_init__(self) -> None:
        if (self.choices is None) != (self.history is None):
            raise InputError("only one of choices and history is present")
        if (self.settings is not None) != (self.format > 1 and self.history is not None):
            raise InputError("settings must be present if and only if format is above 1 and history is present")


def write_checkpoint(path: Path, metadata: CheckpointMetadata, tensors: Tensors) -> None:
    """Atomically write a checkpoint that only its owner can read."""
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    document = add_checksum(dump_document(replace(metadata, sha256=hash_tensors(tensors))))
    path.parent.mkdir(parents=True, exist_ok=True)
    write_private_file(path, _encode_safetensors(tensors, {"salt": json.dumps(document)}))


def read_checkpoint(path: Path) -> tuple[CheckpointMetadata, Tensors]:
    """Read and verify a checkpoint of format 1 or 2.

    Raises:
        InputError: The file is damaged, exceeds a size limit, has an unknown format, or names an unregistered codec.
        OSError: The file cannot be read.
    """
    check_regular_file(path, MAX_CHECKPOINT_BYTES)
    try:
        document = _read_document(path)
    except _PARSE_ERRORS as error:
        raise create_damage_error(path, error) from error
    check_format(document, FORMAT, path)
    try:
        verify_checksum(document, "the metadata")
        metadata = parse_document(CheckpointMetadata, document)
        with safetensors.safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if metadata.format > 1 and hash_tensors(tensors) != metadata.sha256:
            raise InputError("the tensors do not match their checksum")
        if tensors and metadata.history is None:
            raise InputError("it has tensors but no history")
    except UnregisteredNameError as error:
        raise InputError(f"Cannot load {path}: {error}") from error
    except _PARSE_ERRORS as error:
        raise create_damage_error(path, error) from error
    return metadata, tensors


def hash_tensors(tensors: Mapping[str, torch.Tensor]) -> str:
    """Return the SHA-256 of each tensor's name, dtype, shape and bytes, in order of name."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, str(tensor.dtype), list(tensor.shape)]).encode())
        if tensor.numel():
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def create_damage_error(path: Path, cause: Exception) -> InputError:
    """Return the error for a checkpoint that cannot be used because of `cause`."""
    return InputError(f"{path} is damaged ({summarize_error(cause)}). Remove it, and train from the start.")


def _encode_safetensors(tensors: Tensors, metadata: dict[str, str]) -> bytes:
    if tensors:
        return safetensors.torch.save(tensors, metadata)
    # Older releases of safetensors write an invalid header for a file that has metadata and no tensors.
    header = json.dumps({"__metadata__": metadata}).encode()
    return len(header).to_bytes(8, "little") + header


def _read_document(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        if header_size > MAX_JSON_BYTES:
            raise InputError(f"its header has {header_size:,} bytes, and the limit is {MAX_JSON_BYTES:,}")
        header = parse_json(file.read(header_size))
    document = parse_json(str.encode(header["__metadata__"]["salt"]))
    if not isinstance(document, dict):
        raise InputError("the metadata is not a JSON object")
    return document
