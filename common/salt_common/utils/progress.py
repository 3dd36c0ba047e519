"""The callback through which long-running functions report their progress."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Receives the name of a stage, its completed units and its total units."""


def ignore_progress(stage: str, completed: int, total: int) -> None:
    """Do nothing. This is the default `Progress`."""
