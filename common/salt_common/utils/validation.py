"""Range checks whose errors name the parameter and the value."""

import math

from salt_common.errors import InputError


def check_range(
    name: str, value: float, low: float, high: float = math.inf, *, open_low: bool = False, open_high: bool = False
) -> None:
    """Raise InputError unless `value` is between `low` and `high`. NaN is in no range.

    Args:
        name: The parameter, as the user wrote it.
        value: Its value.
        low: The lower bound.
        high: The upper bound.
        open_low: Whether `low` itself is excluded.
        open_high: Whether `high` itself is excluded.
    """
    is_above_low = value > low if open_low else value >= low
    is_below_high = value < high if open_high else value <= high
    if is_above_low and is_below_high:
        return
    if high == math.inf:
        bounds = f"{'above' if open_low else 'at least'} {low:.10g}"
    else:
        bounds = f"in {'(' if open_low else '['}{low:.10g}, {high:.10g}{')' if open_high else ']'}"
    raise InputError(f"{name} must be {bounds}, got {value}.")
