"""Checksums and schema validation for the JSON documents in stored formats."""

import hashlib
import json
from collections.abc import Mapping
from functools import cache
from typing import Any, TypeVar

from pydantic import ConfigDict, TypeAdapter, ValidationError

from salt_common.errors import InputError, UnregisteredNameError

CHECKSUM_KEY = "checksum"

FORBID_UNKNOWN_KEYS = ConfigDict(extra="forbid")
"""The `__pydantic_config__` of a schema. It also applies to the dataclasses nested in that schema."""

Schema = TypeVar("Schema")


def add_checksum(document: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `document` whose `checksum` is the SHA-256 of the canonical JSON of all other keys."""
    content = {key: value for key, value in document.items() if key != CHECKSUM_KEY}
    canonical = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return content | {CHECKSUM_KEY: hashlib.sha256(canonical.encode()).hexdigest()}


def verify_checksum(document: Mapping[str, Any], name: str) -> None:
    """Verify the checksum of a document of any format. `name` identifies the document in the error message.

    Format 1 has no checksum. If one is present it is verified anyway, because the format number can be corrupted too.

    Raises:
        InputError: The checksum is missing or does not match.
    """
    if document.get("format") == 1 and CHECKSUM_KEY not in document:
        return
    if document.get(CHECKSUM_KEY) != add_checksum(document)[CHECKSUM_KEY]:
        raise InputError(f"{name} does not match its checksum")


def parse_document(schema: type[Schema], document: Mapping[str, Any]) -> Schema:
    """Convert parsed JSON to the dataclass `schema`. The checksum is not a field of any schema, and is skipped.

    Raises:
        InputError: A key is missing or unknown, or its value is invalid. The message names the first such key.
        UnregisteredNameError: That value is the name of a codec or a defense that is not registered.
    """
    content = {key: value for key, value in document.items() if key != CHECKSUM_KEY}
    try:
        return _create_type_adapter(schema).validate_python(content)  # type: ignore[arg-type]
    except ValidationError as error:
        first_error = error.errors(include_url=False, include_input=False)[0]
        key = ".".join(map(str, first_error["loc"]))
        reason = first_error["msg"].removeprefix("Value error, ")
        is_unregistered = isinstance(first_error.get("ctx", {}).get("error"), UnregisteredNameError)
        error_type = UnregisteredNameError if is_unregistered else InputError
        raise error_type(f"{key}: {reason}" if key else reason) from error


def dump_document(value: Any) -> dict[str, Any]:
    """Convert a dataclass to a dictionary with its stored keys, which are the fields' aliases where they have one."""
    return _create_type_adapter(value.__class__).dump_python(value, by_alias=True, warnings=False)


@cache
def _create_type_adapter(schema: type) -> TypeAdapter:
    return TypeAdapter(schema)
