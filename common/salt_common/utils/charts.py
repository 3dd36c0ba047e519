"""Lays out line charts. Coordinates are percentages of the plot area, so that a chart scales and its text does not."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

Points = Sequence[tuple[float, float]]

_MAX_MARKERS = 20


@dataclass(frozen=True)
class Axis:
    """The range of an axis, and its tick labels by value."""

    low: float
    high: float
    ticks: dict[float, str]

    def compute_position(self, value: float) -> float:
        """Return the position of `value`, as a percentage of the axis."""
        return round(100 * (value - self.low) / (self.high - self.low), 2)


@dataclass(frozen=True)
class Point:
    """A data `value` and its position, in percent from the top left corner."""

    x: float
    y: float
    value: float


@dataclass(frozen=True)
class Chart:
    """The axes of a chart, and the points of each line by its label."""

    x: Axis
    y: Axis
    lines: dict[str, list[Point]]
    has_markers: bool


def build_epoch_chart(series: Mapping[str, Sequence[float]], *, is_percentage: bool = False) -> Chart:
    """Return a chart of `series`, which have one value for each epoch."""
    epoch_count = max(map(len, series.values()))
    last_epoch = max(epoch_count, 1)
    tick_spacing = max(round(_round_up_spacing(last_epoch / 6)), 1)
    ticks: dict[float, str] = {epoch: str(epoch) for epoch in (1, *range(tick_spacing, epoch_count + 1, tick_spacing))}
    x_axis = Axis(0.5, last_epoch + 0.5, ticks)
    return _build_chart(x_axis, {label: list(enumerate(values, 1)) for label, values in series.items()}, is_percentage)


def build_drop_rate_chart(drop_rates: Sequence[float], series: Mapping[str, Sequence[float]]) -> Chart:
    """Return a chart of `series`, which have one accuracy for each of `drop_rates`."""
    x_axis = Axis(-0.03, max(drop_rates) + 0.03, {rate: f"{rate:.0%}" for rate in drop_rates})
    lines = {label: list(zip(drop_rates, values, strict=True)) for label, values in series.items()}
    return _build_chart(x_axis, lines, is_percentage=True)


def build_logarithmic_chart(series: Mapping[str, Points]) -> Chart:
    """Return a chart of `series`, which are pairs of a count and a fraction, with a logarithmic axis of counts."""
    lines = {label: [(math.log10(size), accuracy) for size, accuracy in points] for label, points in series.items()}
    x_values = [x for points in lines.values() for x, _ in points]
    low = min(x_values) - 0.1
    high = max(x_values) + 0.1
    factors = (1, 2, 5) if high - low < 2 else (1,)
    sizes = [factor * 10**exponent for exponent in range(math.ceil(high)) for factor in factors]
    ticks = {math.log10(size): f"{size:,}" for size in sizes if low <= math.log10(size) <= high}
    return _build_chart(Axis(low, high, ticks), lines, is_percentage=True)


def build_trade_off_chart(points: Points) -> Chart:
    """Return a chart of accuracy against SSIM, from `points` that are pairs of SSIM and accuracy."""
    x_axis = _build_value_axis([ssim for ssim, _ in points], is_percentage=False)
    return _build_chart(x_axis, {"accuracy": points}, is_percentage=True)


def _build_chart(x_axis: Axis, series: Mapping[str, Points], is_percentage: bool) -> Chart:
    """Omit values that are not finite, such as the loss of a run that diverged."""
    finite_values = [y for points in series.values() for _, y in points if math.isfinite(y)]
    y_axis = _build_value_axis(finite_values, is_percentage=is_percentage)
    lines = {
        label: [
            Point(x_axis.compute_position(x), round(100 - y_axis.compute_position(y), 2), y)
            for x, y in points
            if math.isfinite(y)
        ]
        for label, points in series.items()
    }
    return Chart(x_axis, y_axis, lines, has_markers=max(map(len, series.values())) <= _MAX_MARKERS)


def _build_value_axis(values: Sequence[float], *, is_percentage: bool) -> Axis:
    low = min(values, default=0.0)
    high = max(values, default=1.0)
    if is_percentage:  # with no margin, a difference of one image would fill the plot
        low = max(low - 0.02, 0.0)
        high = min(high + 0.02, 1.0)
    else:
        low = min(low, 0.0)
        high = max(high, 1e-3)
    spacing = max(_round_up_spacing((high - low) / 5), 0.01 if is_percentage else 0.0)
    multiples = range(math.floor(low / spacing + 1e-9), math.ceil(high / spacing - 1e-9) + 1)
    ticks = [multiple * spacing for multiple in multiples]
    return Axis(ticks[0], ticks[-1], {tick: f"{tick:.0%}" if is_percentage else f"{tick:g}" for tick in ticks})


def _round_up_spacing(min_spacing: float) -> float:
    """Round `min_spacing` up to 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(min_spacing))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= min_spacing)
