"""Converts custom defenses to and from their entries in adapter.json and in a checkpoint's signature."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from salt_client.defenses.base import DEFENSES, Defense
from salt_common.errors import InputError, UnregisteredNameError, summarize_error
from salt_common.utils.documents import FORBID_UNKNOWN_KEYS, parse_document


@dataclass(frozen=True)
class _DefenseSchema:
    __pydantic_config__ = FORBID_UNKNOWN_KEYS

    name: str
    parameters: dict[str, Any]


def dump_defenses(defenses: Sequence[Defense]) -> list[dict[str, Any]]:
    """Return the stored entry of each defense."""
    return [{"name": defense.name, "parameters": defense.to_dict()} for defense in defenses]


def parse_defenses(entries: Any) -> tuple[Defense, ...]:
    """Return the defenses that `dump_defenses` gave `entries` for.

    Raises:
        InputError: An entry is malformed.
        UnregisteredNameError: An entry's name is not registered.
    """
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise InputError("defenses must be a list of objects")
    return tuple(_build_defense(parse_document(_DefenseSchema, entry)) for entry in entries)


def encode_canonical_json(defenses: Sequence[Defense]) -> str:
    """Return JSON that is the same before and after the defenses are stored, which may turn 1 into 1.0."""
    stored = json.loads(json.dumps(dump_defenses(defenses)))
    return json.dumps(dump_defenses(parse_defenses(stored)), sort_keys=True)


def check_serializable(defense: Defense) -> None:
    """Raise InputError unless `defense` can be stored and restored, so that this fails before training does."""
    class_name = type(defense).__name__
    if type(defense) not in DEFENSES.values():
        raise InputError(f"defenses contains an unregistered {class_name}. Use @register_defense(name) on its class.")
    try:
        stored = json.dumps(dump_defenses([defense]), allow_nan=False)
        restored = encode_canonical_json([defense])
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"The parameters of {class_name} cannot be stored ({summarize_error(error)}).\n"
            "Make them JSON values, or implement to_dict and from_dict."
        ) from error
    if json.loads(restored) != json.loads(stored):
        raise InputError(f"{class_name} is stored as {stored}, but restored as {restored}. Correct its from_dict.")


def _build_defense(entry: _DefenseSchema) -> Defense:
    if entry.name not in DEFENSES:
        raise UnregisteredNameError(
            f"The defense {entry.name[:64]!r} is not registered.\n"
            "In Python, import the module that registers it before you load the adapter."
        )
    return DEFENSES[entry.name].from_dict(entry.parameters)
