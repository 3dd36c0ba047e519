"""Shortens lists for messages."""

from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")

_MAX_LISTED_ITEMS = 6


def format_list(items: Sequence[Item], format_item: Callable[[Item], str] = str) -> str:
    """Return the first few `items`, separated by commas, and the number of the others."""
    remainder = f" and {len(items) - _MAX_LISTED_ITEMS} more" if len(items) > _MAX_LISTED_ITEMS else ""
    return ", ".join(map(format_item, items[:_MAX_LISTED_ITEMS])) + remainder
