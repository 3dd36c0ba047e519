"""Reads and writes JSON within size limits, and checks the format version of a stored file."""

import json
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from salt_common.errors import InputError, summarize_error
from salt_common.utils.input_files import reject_special_file

MAX_JSON_BYTES = 16 << 20

MAX_JSON_VALUES = 500_000


def encode_json(document: Mapping[str, Any]) -> bytes:
    """Serialize `document` as indented JSON with a final newline."""
    return (json.dumps(document, indent=2) + "\n").encode()


def parse_json(content: bytes) -> Any:
    """Parse JSON of a bounded number of values, each of which costs far more to parse and validate than its bytes.

    Raises:
        ValueError: `content` is not JSON, or has more than MAX_JSON_VALUES commas and opening brackets.
        RecursionError: `content` is nested too deeply.
    """
    if sum(map(content.count, b",[{")) > MAX_JSON_VALUES:
        raise ValueError(f"it exceeds the limit of {MAX_JSON_VALUES:,} values")
    return json.loads(content)


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that contains one JSON object.

    Raises:
        InputError: The file is unreadable, exceeds a size limit, or is not a JSON object.
    """
    reject_special_file(path)
    try:
        with path.open("rb") as file:
            content = file.read(MAX_JSON_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
    if len(content) > MAX_JSON_BYTES:
        raise InputError(f"{path} exceeds the limit of {MAX_JSON_BYTES:,} bytes for a JSON file. Check the path.")
    try:
        document = parse_json(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {summarize_error(error)}. Correct or restore it.") from error
    if not isinstance(document, dict):
        raise InputError(f"{path} does not contain a JSON object. Correct or restore it.")
    return document


def check_format(document: Mapping[str, Any], max_version: int, path: Path) -> None:
    """Raise InputError unless the `format` key of `document` is in [1, max_version]."""
    version = document.get("format")
    if version is None:
        raise InputError(f'{path} has no "format" key. Check the path, or restore the file.')
    if type(version) is not int or not 1 <= version <= max_version:
        raise InputError(
            f"{path} has format {reprlib.repr(version)}, and this release reads up to format {max_version}. "
            "Upgrade SALT if a later release wrote it."
        )
